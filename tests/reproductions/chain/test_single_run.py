import io

import numpy as np
import pytest
from rich.console import Console

from reproductions.chain.single_run import Frame, FrameFormatter, FrameRecorder


@pytest.mark.parametrize("width", [40, 80, 200])
def test_row_fits_terminal(width):
    console = Console(file=io.StringIO(), force_terminal=True, width=width)
    frame = Frame(20_000, -1.234e-5, np.arange(1000) < 500)
    row = FrameFormatter(None, 20_000, console).format_row(frame)
    assert len(row) == width - 1
    assert row.startswith("█") and "   epoch" in row


@pytest.mark.parametrize(("encoding", "blocks"), [("utf-8", " ▁▄▇█"), ("cp1252", " .=%#")])
def test_block_levels(encoding, blocks):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), encoding), force_terminal=False)
    frame = Frame(0, 1.0, np.array([0, 1e-9, 0.5, 0.999, 1]))
    assert FrameFormatter(None, 9, console).format_row(frame) == blocks + " epoch 0 loss 1"


def test_image_is_bounded_and_keeps_endpoints():
    recorder = FrameRecorder()
    for epoch in range(9001):
        recorder.add_frame(Frame(epoch, 0.0, np.ones(3000 if epoch == 9000 else 2)))
    epochs = list(recorder.image_rows)
    assert 500 < len(epochs) <= 1024
    assert (epochs[0], epochs[-1]) == (0, 9000)
    assert np.diff(epochs).max() <= 40
    assert recorder.image_rows[9000].tolist() == [1] * 1024
