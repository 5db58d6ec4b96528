import pytest
from expressions import (
    MISMATCHES,
    ON_PACKED_VALUES,
    UNSUPPORTED,
    WITH_KERNELS,
    check_line,
    evaluate_refused,
)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("line", WITH_KERNELS)
def test_with_kernels(backend, line):
    check_line(line, backend.device)


@pytest.mark.parametrize("line", ON_PACKED_VALUES)
def test_on_packed_values(line):
    check_line(line)


@pytest.mark.parametrize("line", UNSUPPORTED)
def test_unsupported_operations_point_to_per_image(line):
    with pytest.raises(NotImplementedError, match=r"torchragged\.per_image"):
        evaluate_refused(line)


def test_a_size_is_not_a_scalar_argument():
    for line in ("torch.arange(h)", "torch.arange(0, h, 2)", "torch.linspace(0, 1, h)"):
        with pytest.raises((TypeError, NotImplementedError), match=r"torchragged\.per_image"):
            evaluate_refused(line)


def test_the_error_names_the_operation():
    with pytest.raises(NotImplementedError, match=r"^matrix_exp is not supported"):
        evaluate_refused("torch.matrix_exp(x)")


@pytest.mark.parametrize("line", MISMATCHES)
def test_mismatches_name_their_cause(line):
    with pytest.raises(RuntimeError, match=MISMATCHES[line]):
        evaluate_refused(line)
