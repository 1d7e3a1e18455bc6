import pytest
from matplotlib.figure import Figure

from plots import style


def test_failed_save_preserves_old_file(tmp_path, monkeypatch):
    def write_partially(figure, path, **options):
        path.write_text("partial")
        raise OSError("No space left on device")

    (tmp_path / "old.png").write_text("complete")
    monkeypatch.setattr(Figure, "savefig", write_partially)
    with pytest.raises(OSError, match="No space"), style.figure(tmp_path / "old"):
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["complete"]


def test_enable_pdf_output(tmp_path):
    with style.enable_pdf_output(True), style.figure(tmp_path / "inside", (1, 1)):
        pass
    with style.figure(tmp_path / "outside", (1, 1)):
        pass
    assert [path.name for path in tmp_path.glob("*.pdf")] == ["inside.pdf"]
    assert (tmp_path / "inside.pdf").read_bytes().startswith(b"%PDF")
