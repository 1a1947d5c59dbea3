import pytest

from jaxkv.tables.mesh import MeshTable


@pytest.fixture
def only_owners_step(monkeypatch):
    """The slower step gives the same weights, and so would hide a fault in the choice."""
    everywhere = MeshTable._pushed_everywhere

    def checked(table, *arguments):
        assert not table.is_sharded
        return everywhere(table, *arguments)

    monkeypatch.setattr(MeshTable, "_pushed_everywhere", checked)
