import os

__version__ = os.environ.get("STANDIN_VERSION", "1.2.1")
NEW = __version__.startswith("1.3")
