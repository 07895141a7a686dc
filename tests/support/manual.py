"""The examples in the README and the docs."""

import importlib.util
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def blocks(page):
    """(need, code) for each Python block. The need comes from `<!-- needs: gpu -->` above it, and is "" without."""
    return re.findall(r"(?:<!-- needs: (\w+) -->\n)?```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_examples(page, folder, *needs):
    """Run the blocks that have these needs as one module in `folder`, since Triton reads a kernel from its file."""
    path = folder / f"example_{Path(page).stem.replace('-', '_')}.py"
    path.write_text("\n".join(code for need, code in blocks(page) if need in needs))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
