import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_atari.util.hostlist import compress_hosts, expand_hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("node[08-10,12]", "node08 node09 node10 node12"),
        ("login,n9-ib,n10-ib", "login n9-ib n10-ib"),  # scontrol refuses n[9-10]-ib.
        ("r1n[1-2],r2n1", "r1n1 r1n2 r2n1"),
    ],
)
def test_slurms_notation_both_ways(text, hosts):
    assert expand_hosts(text) == hosts.split()
    assert compress_hosts(reversed(hosts.split())) == text


def test_several_ranges_in_one_name():
    assert expand_hosts("r[1-2]n[1,3] r1n1") == ["r1n1", "r1n3", "r2n1", "r2n3"]


@given(st.sets(st.from_regex(r"[ab][019]{0,3}(x1?)?", fullmatch=True), max_size=30))
def test_compressing_loses_no_host_and_adds_none(hosts):
    assert sorted(expand_hosts(compress_hosts(hosts))) == sorted(hosts)
