import sys

from . import infos

sys.modules[__name__] = infos
