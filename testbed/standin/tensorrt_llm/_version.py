import os

__version__ = os.environ.get("STANDIN_VERSION", "1.2.1")
_RELEASE = tuple(map(int, __version__.split(".")[:2]))
NEW = _RELEASE >= (1, 3)
SINCE_1_4 = _RELEASE >= (1, 4)
