import pytest
import text_lines


def test_the_crnn_learns_to_read():
    assert text_lines.train() > 0.9


def test_the_monai_loop_learns_to_segment():
    assert pytest.importorskip("segment_scans").train() > 0.85
