"""Running a network with drawn weights, as fast as their law allows."""
