import re

from batchspec.config.keys import GROUPS, known_keys
from batchspec.config.meanings import command_meanings, documented_keys


def test_every_key_and_command_has_its_meaning_as_a_comment_in_conf():
    meanings = {key.name: key.meaning for key in documented_keys()}
    kinds = {f"{group}.kind" for group in GROUPS}
    assert meanings.keys() == {*known_keys(), *GROUPS} - kinds - {"command"}
    assert [name for name, meaning in (meanings | command_meanings()).items() if not meaning] == []


def test_help_opens_with_usage_and_examples_and_explains_every_key(jobs):
    printed = jobs.main("--help")
    assert printed.startswith("Usage:") and printed.index("Examples:") < printed.index("Keys")
    assert printed == jobs.main()
    assert jobs.main("-h", "sampling.temprature=1", status=2).startswith(printed)
    # Scripts such as jobs/own_head.sh read settings from these lines.
    assert re.findall("^  limit: (.*)", jobs.main("input.limit=7", "--help"), re.MULTILINE) == ["7"]
    for name in (*command_meanings(), *(key.name for key in documented_keys())):
        assert re.search(rf"^  {name}(=\S+)?  +\S", printed, re.MULTILINE), name
    assert re.search(r"sampling.max_tokens=1024 +Most tokens in a completion\n", printed)
    assert "Each task's time limit. Only with launcher slurm." in printed
    assert "](" not in printed


def test_version(jobs):
    assert re.fullmatch(r"batchspec .+\n", jobs.main("--version"))
