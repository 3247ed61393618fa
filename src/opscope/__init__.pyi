# The public API. Type checkers read this file, and `lazy_loader` imports each name on first access.

from . import summary as summary
from .analysis.check.api import CheckResult as CheckResult
from .analysis.check.api import check as check
from .analysis.compare.api import compare as compare
from .analysis.compare.result import CompareResult as CompareResult
from .analysis.describe.api import describe as describe
from .analysis.describe.descriptor import Descriptor as Descriptor
from .analysis.nan.api import find_nan as find_nan
from .analysis.nan.result import NanResult as NanResult
from .analysis.replay.api import replay as replay
from .analysis.replay.result_types import ReplayResult as ReplayResult
from .analysis.replay.result_types import RunReplay as RunReplay
from .analysis.replay.target_support import Support as Support
from .analysis.replay.target_support import supports as supports
from .analysis.stored_run_watchpoints import WatchResult as WatchResult
from .analysis.stored_run_watchpoints import watch as watch
from .analysis.stored_run_watchpoints import write_tensorboard as write_tensorboard
from .errors import OpscopeError as OpscopeError
from .errors import RunError as RunError
from .errors import TargetError as TargetError
from .errors import UsageError as UsageError
from .errors import WatchpointError as WatchpointError
from .formats.exporter.api import export as export
from .formats.exporter.export_result import ExportResult as ExportResult
from .formats.importer.api import import_dump as import_dump
from .formats.importer.api import open_run as open_run
from .formats.mindspore.chunk_reassembly import reassemble_chunks as reassemble_chunks
from .session.api import Recording as Recording
from .session.api import record as record
from .session.model_recording import record_model as record_model
from .store.hit_and_summary_events import Hit as Hit
from .store.hit_and_summary_events import Summary as Summary
from .store.op_and_tensor import Op as Op
from .store.op_and_tensor import Tensor as Tensor
from .store.run_copy import copy_run as copy_run
from .store.run_reader import Run as Run
from .testing import assert_runs_agree as assert_runs_agree
from .viewer.html_page import write_html as write_html
from .viewer.server import Viewer as Viewer
from .viewer.server import view as view
from .watchpoints.rule_parser import Rule as Rule

__version__: str
