from .cohort.records import Records as Records
from .errors import InputError as InputError
from .errors import NotApplicable as NotApplicable
from .errors import PluginError as PluginError
from .errors import VlmhardenError as VlmhardenError
from .hookspecs import hookimpl as hookimpl
from .plugin import Options as Options

__version__: str
from .hookspecs import Register as Register
