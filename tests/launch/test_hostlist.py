import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.launch.hostlist import MAX_HOSTS, expand_counts, expand_hosts
from preflight.model.text import host_ranges
from tests.lab.job import SYSTEM_PATH, need


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[08-10,3],login", "gpu08 gpu09 gpu10 gpu3 login"),
        ("n[9-10]", "n9 n10"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("n[1-2]-ib.example.org", "n1-ib.example.org n2-ib.example.org"),
        ("a b,,c", "a b c"),
    ],
)
def test_expands(text, names):
    assert expand_hosts(text) == names.split()


@pytest.mark.parametrize("text", ["", ",", "n[1-2", "n1-2]", "n[[1]]", "n[]", "n[2-1]", "n[1-]", "n[a]", "n;ls", "{}"])
def test_refuses_malformed(text):
    with pytest.raises(ValueError, match=r"unexpected|no host|rising range"):
        expand_hosts(text)


@pytest.mark.parametrize("text", ["n[1-999999999999]", "a[1-9999]b[1-9999]c[1-9999]", "a[1-40000],b[1-40000]"])
def test_refuses_past_the_limit(text):
    with pytest.raises(ValueError, match=f"limit of {MAX_HOSTS}"):
        expand_hosts(text)


def test_reaches_the_limit():
    assert len(expand_hosts(f"n[1-{MAX_HOSTS}]")) == MAX_HOSTS


def test_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
    with pytest.raises(ValueError, match="limit"):
        expand_counts("1(x99999999999)")


@given(st.sets(st.from_regex(r"(gpu|a-|r1n)[0-9]{0,3}(\.ib)?", fullmatch=True), min_size=1))
def test_reads_back_the_ranges_that_reports_print(names):
    assert sorted(expand_hosts(host_ranges(names))) == sorted(names)


spans = st.builds(
    lambda low, more, width: f"{low:0{width}}-{low + more:0{width}}" if more else f"{low:0{width}}",
    st.sampled_from([0, 1, 7, 8, 9, 42, 98, 99, 999]),
    st.integers(0, 3),
    st.integers(1, 4),
)
words = st.sampled_from(["gpu", "n", "hp-", "ip-10-0-", "a.b", "x1y", "r_"])
bracketed = st.builds(
    lambda word, inside: f"{word}[{','.join(inside)}]", words, st.lists(spans, min_size=1, max_size=3)
)
entries = st.one_of(
    st.sampled_from(["login", "n007", "a.b.c"]), st.lists(bracketed, min_size=1, max_size=3).map("".join)
)


@pytest.fixture(scope="module")
def scontrol(tmp_path_factory):
    need("scontrol")
    conf = tmp_path_factory.mktemp("slurm") / "slurm.conf"
    conf.write_text("ClusterName=lab\nSlurmctldHost=localhost\n")
    command = [shutil.which("scontrol", path=SYSTEM_PATH), "show", "hostnames"]
    return lambda text: subprocess.check_output([*command, text], env={"SLURM_CONF": str(conf)}, text=True).split()


@settings(max_examples=300)
@given(text=st.lists(entries, min_size=1, max_size=4).map(",".join))
def test_agrees_with_scontrol(scontrol, text):
    assert expand_hosts(text) == scontrol(text)
