"""Prints what the metrics, losses and filters of other libraries do with a RaggedBatch.

python scripts/sweep_libraries.py [WORD ...]    # Only the calls that hold one of these words.

Each call in tests/library_calls.py runs in float64 on batches of 1 to 4 images. "Runs" means that
its values and gradients are those of its oracle, or of a dense batch where the sizes are equal.
"Refused" is an error that points to `per_image`. The exit status is 1 if any verdict is unexpected.
"""

import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from library_calls import CALLS, SIZES, expected_verdict, verdict

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    surprises = 0
    for call in CALLS:
        if any(word in call for word in sys.argv[1:] or [""]):
            verdicts = [verdict(call, sizes) for sizes in SIZES]
            surprises += verdicts != [expected_verdict(call, sizes) for sizes in SIZES]
            print(f"{call}: {'; '.join(sorted(set(verdicts)))}", flush=True)
    print(f"{surprises} unexpected")
    sys.exit(surprises > 0)
