import pytest

from fleets import kinds, node, nodes
from ppo_atari.host.machine import cpu_id, describe_machine
from support import strict

XEON = "cpu family\t: 6\nmodel\t\t: {}\nmodel name\t: Intel(R) Xeon(R) Processor\n"
ARM = "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: {}\n"


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        (2 * XEON.format(207), "family 6, model 207"),
        (ARM.format("0xd4f"), "implementer 0x41, part 0xd4f"),
        (ARM.format("0xd87") + ARM.format("0xd85"), "implementer 0x41, part 0xd85 and 0xd87"),
        ("processor\t: 0\n", None),
    ],
)
def test_a_cpu_is_known_by_its_numbers(cpuinfo, expected):
    assert cpu_id(cpuinfo) == expected


def test_the_numbers_are_stored():
    assert describe_machine().cpu_id.startswith(("family", "implementer"))


def test_cpus_of_one_name_differ_by_their_numbers_if_both_have_them(run, fleet):
    nodes(3, gpus=1, machine={"cpu_id": "family 6, model 207"})
    node("node04", gpus=1, machine={"cpu_id": "family 6, model 143"})
    node("node05", gpus=1)
    assert kinds(fleet()) == {"node04": {"other_hardware"}}
    compared = strict(run("compare", "fleet/node01", "fleet/node04", "--json").out)
    assert compared["differences"]["cpu_id"] == ["family 6, model 207", "family 6, model 143"]
