"""One object for each theorem: what it measures, how it spends delta, and its formula."""
