"""Whether this release of torch traces batches correctly. Asked once, before the first graph."""

import functools
import os
import re
import subprocess
import sys

import torch

from torchragged._compat import find
from torchragged._dynamo.patches import WRAPPERS

# The releases under which tracing has been tested.
TESTED = {"2.11", "2.14"}

in_trial = False

FRAME_NEEDS = [
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame._FrameAction.SKIP",
]
# The private names that tracing relies on.
NEEDS = [
    *FRAME_NEEDS,
    *(f"_dynamo.{path}" for path in WRAPPERS),
    "_C._is_torch_function_all_disabled",
    "_guards.CompileContext.try_get",
    "_dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "_dynamo.symbolic_convert.compare_op_handlers",
    "_dynamo.variables.VariableTracker.build",
    "_dynamo.variables.torch_function.can_dispatch_torch_function",
    "_dynamo.variables.torch_function.dispatch_torch_function",
    "_dynamo.variables.torch_function._get_all_args",
    "_dynamo.exc.unimplemented",
    "_dynamo.exc.RestartAnalysis",
    "_dynamo.graph_break",
    "_assert_async",
    "_check",
]


def _is_tested(version: str) -> bool:
    """A nightly or a release candidate is not the release that it leads to."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
    return release is not None and release[1] in TESTED


@functools.cache
def _failed_trial() -> str:
    """In a process of its own, since this one is in the middle of tracing."""
    trial = subprocess.run(
        [sys.executable, "-m", "torchragged._dynamo.trial"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if trial.returncode == 0:
        return ""
    return trial.stdout.strip() or trial.stderr.strip()[-500:] or f"exit status {trial.returncode}"


def check() -> None:
    missing = [path for path in NEEDS if find(path) is None]
    if missing:
        fault = f"lacks torch.{missing[0]}"
    elif not in_trial and not _is_tested(torch.__version__) and _failed_trial():
        fault = f"failed a trial of tracing ({_failed_trial()})"
    else:
        return
    raise RuntimeError(
        f"torchragged cannot be compiled under torch {torch.__version__}, which {fault}. "
        "Run the model without torch.compile, or upgrade torchragged"
    )
