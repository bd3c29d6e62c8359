"""Files of hosts: each line gives its hosts, or is refused by its number."""

from pathlib import Path

import pytest

from ppo_atari.cluster.hosts import read_hosts
from ppo_atari.errors import Refused


@pytest.mark.parametrize(
    "text",
    [
        "n1 n2",
        "n1 # head node\nn2 # gpu node\n",
        "n1,n2\r",
        '# rack 1\nn1  # a spare\n\n"n2"\n',
        "n1 slots=8 max_slots=8\nn2:8\n",
        "n1.example.org\nn1\nN1\nn2\n",
        "Host name\nn1\nn2\n",
        "NODELIST   NODES PARTITION STATE\nn1   1  new* idle#\nn2  1  new* mix\nn1  1  old idle\n",
        "Mon Jun 01 12:00:00 2026\nNODELIST NODES STATE REASON\nn1 1 idle none\nn2 1 down no fan\n",
        "PARTITION AVAIL TIMELIMIT NODES STATE NODELIST\na* up 1 1 idle# n1\nb up 1 1 mix n2\n",
        "REASON USER TIMESTAMP NODELIST\nno fan root 2026-06-01 n[1,2]\n",
        'rack,Host name,GPUs\nr1,n1,8\n"r 1, top",n2,8\n,,\n',
        'ticket,host\n"RMA #4711",n1\nRMA #4712,n2\n',
        'host,remark\nn1,"two lines,\nof which this is no host"\nn2,\n',
        "#,host\n1,n1\n2,n2\n",
        "host;rack, row\nn1;r1, a\n#n3;r1\nn2;r1\n",
        "host\tGPUs\nn1\t8\nn2\t8\n",
    ],
)
def test_a_hosts_file_as_people_keep_it(text):
    Path("hosts").write_text(text)
    assert read_hosts("hosts") == ["n1", "n2"]


def test_lists_of_several_kinds_of_node_on_one_line():
    Path("hosts").write_text("cpu[01-02] gpu[01-02]\nlogin\n")
    assert read_hosts("hosts") == ["cpu01", "cpu02", "gpu01", "gpu02", "login"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n1 1 new* idle\n", "line 1: 1 is a number"),
        ("n1\nn2 idle#\n", "line 2: 'idle#' is not a host's name"),
        ("n1\nnode[01:06] ansible_user=me\n", "line 2: '01:06'"),
        ("n1 ansible_user=me\n", "line 1: 'ansible_user=me'"),
        ("Delivery report\nrack,host\nr1,n1\n", "line 2: a table's head must come first"),
        ("host,rack\nn1 (spare),r1\n", "line 2: '.spare.'"),
        ("host,rack\nn1,r1\n,r2\n", "line 3: .* names no host"),
        ("ticket,host\n#4711,n1\n", "line 2: it could be a comment or a row"),
        ('host,remark\nn1,"never closed\nn2,\n', "line 3: its quotes do not match"),
        ("Serial Number Host Rack\nx1 n1 r1\n", "line 2: .* the columns of its head"),
        ("rack,host\nr1,n1,n2\n", "line 2: .* the columns of its head"),
        ("PARTITION NODES STATE\nnew 64 idle\n", "line 2: 64 is a number"),
    ],
)
def test_any_other_line_is_refused(text, cause):
    Path("hosts").write_text(text)
    with pytest.raises(Refused, match=cause):
        read_hosts("hosts")
