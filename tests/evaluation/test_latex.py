import re
import shutil
import subprocess

import pytest

from covnet.evaluation.report.latex import escaped

CHARACTERS = "".join(map(chr, [*range(0x500), *range(0x2000, 0x2300), 0x80BA, 0x1F642, 0xDC80]))


def test_every_character_becomes_printable_ascii_that_latex_takes_for_text():
    for character in CHARACTERS:
        text = escaped(f"a{character}b")
        assert text.isascii()
        assert text.isprintable()
        assert not set(re.sub(r"\$[^$]+\$|\\.", "", text)) & set('&%$#_^~"<>|\\'), character
    assert escaped("a--b, -0.5, CT-0.5") == "a-{}-b, $-$0.5, CT-0.5"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
def test_every_character_compiles(tmp_path):
    rows = "\n".join(rf"{escaped(character)} & x \\" for character in CHARACTERS)
    (tmp_path / "table.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}\begin{{tabular}}{{ll}}{rows}"
        r"\end{tabular}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-draftmode", "table.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-1000:]
