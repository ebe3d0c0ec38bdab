import sys

from keras_pacbayes.cli.commands import main

sys.exit(main())
