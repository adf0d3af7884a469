from .cohort.records import Records as Records
from .errors import InputError as InputError
from .errors import NotApplicable as NotApplicable
from .errors import PluginError as PluginError
from .errors import VlmhardenError as VlmhardenError
from .hookspecs import hookimpl as hookimpl
from .plugin import Options as Options

__version__: str
from .hookspecs import Register as Register
from .checkpoint.checkpoint import Checkpoint as Checkpoint
from .checkpoint.checkpoint import Family as Family
from .checkpoint.side_files import parse_json as parse_json
from .checkpoint.side_files import read_side_files as read_side_files
from .checkpoint.side_files import side_files_folder as side_files_folder
from .checkpoint.towers import Head as Head
from .checkpoint.towers import ImageTower as ImageTower
from .checkpoint.towers import TextTower as TextTower
from .checkpoint.towers import Tokens as Tokens
from .checkpoint.weights import Weights as Weights
from .checkpoint.weights import read_weights as read_weights
from .cohort.cells import column_key as column_key
from .cohort.format import MAX_ROWS as MAX_ROWS
from .cohort.format import CohortFormat as CohortFormat
from .cohort.format import RawCohort as RawCohort
from .cohort.images import ImageSource as ImageSource
