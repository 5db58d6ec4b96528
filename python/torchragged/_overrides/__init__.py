"""From torch's functions to our ops, a file per family. Importing this fills the tables."""

from torchragged._overrides import (  # noqa: F401
    attributes,
    autograd,
    channels,
    compiler,
    conv,
    creation,
    indexing,
    loss,
    norm,
    pointwise,
    pool,
    reduce,
    resample,
    sizes,
    stack,
    views,
)
