"""`python -m tools.notebooks [FILE …]` runs notebooks in a real kernel, and saves their outputs."""

import os
import pathlib
import sys
import tempfile
from typing import Any

import nbclient
import nbformat

NOTEBOOKS = sorted((pathlib.Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def on_small_budgets(notebook: Any) -> Any:
    """Follows the cell that is tagged "parameters" with the values in its own metadata."""
    cells = list(notebook.cells)
    (place,) = (i for i, cell in enumerate(cells) if "parameters" in cell.metadata.get("tags", ()))
    lines = (f"{name} = {value!r}" for name, value in cells[place].metadata["small"].items())
    cells.insert(place + 1, nbformat.v4.new_code_cell("\n".join(lines)))
    return nbformat.v4.new_notebook(cells=cells, metadata=notebook.metadata)


def executed(notebook: Any, **options: Any) -> Any:
    """Runs all cells in an empty folder, and raises the first error."""
    inline = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(
            notebook, record_timing=False, coalesce_streams=True, **options
        )
        return client.execute(cwd=folder, env=inline)


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(executed(nbformat.read(path, 4)), path)
