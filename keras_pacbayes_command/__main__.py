import sys

from keras_pacbayes_command import main

sys.exit(main())
