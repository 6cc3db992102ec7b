from concurrent.futures import ThreadPoolExecutor

import pytest

from verify.cache import cached_bytes


def test_a_stored_value_is_not_made_again(tmp_path):
    assert cached_bytes(tmp_path / "x", lambda: b"first") == b"first"
    assert cached_bytes(tmp_path / "x", lambda: b"second") == b"first"


@pytest.mark.parametrize("kept", [0, 3, 4, 6])
def test_a_damaged_file_is_made_again(tmp_path, kept):
    path = tmp_path / "x"
    cached_bytes(path, lambda: b"first")
    path.write_bytes(path.read_bytes()[:kept])
    assert cached_bytes(path, lambda: b"second") == b"second"


def test_parallel_writers_leave_one_whole_file(tmp_path):
    data = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached_bytes(tmp_path / "x", lambda: data), range(32))) == {data}
    assert [path.name for path in tmp_path.iterdir()] == ["x"]
