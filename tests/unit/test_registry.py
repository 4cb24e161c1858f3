"""The registry's file, and the desired state on which routers and nodes agree."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from common.config.registry import read_registry
from common.errors import StartupError
from common.identity import ModelId
from common.rpc.desired_models import DesiredModels, ModelEntry, ModelState

MODELS = st.builds(ModelId, st.sampled_from("ab"), st.sampled_from("cd"), st.sampled_from("12"))
ENTRIES = st.builds(ModelEntry, MODELS, st.integers(1, 3), st.sampled_from(ModelState), st.just(""), st.booleans())


@given(st.lists(ENTRIES), st.randoms())
def test_rosters_agree_in_whatever_order_news_spreads(entries, rng):
    first, second, relay = DesiredModels(), DesiredModels(), DesiredModels()
    first.merge(entries)
    for entry in rng.sample(entries, len(entries)):
        rng.choice([second, relay]).merge([entry])
    second.merge(relay.shared)
    assert first.entries == second.entries and not first.merge(second.shared)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[models.a]", "models.a.revisions"),
        ('[models.a.revisions.v1]\nsource = "x"\nformat = "gguf"', "format: Input should be 'safetensors'"),
        ('[models.a.revisions.v1]\nsorce = "x"', "sorce"),
        ('[models.a]\ndefault = "v2"\nrevisions.v1.source = "x"', "not among its revisions"),
        ('[models."a@b".revisions.v1]\nsource = "x"', "a@b"),
        ("models = [", "TOML"),
    ],
)
def test_a_mistake_in_the_registry_is_named(tmp_path, text, cause):
    (path := tmp_path / "triptych.toml").write_text(text, "utf-8-sig")
    with pytest.raises(StartupError, match=cause):
        read_registry(path)


def test_only_the_latest_unloads_are_remembered_and_all_copies_agree_on_which():
    entries = [ModelEntry(ModelId("m", str(n)), 10 + n, ModelState.GONE, "", False) for n in range(200)]
    entries.append(ModelEntry(ModelId("kept", "1"), 5, ModelState.SERVING, "", False))
    first, second = DesiredModels(), DesiredModels()
    first.merge(entries)
    for entry in reversed(entries):
        second.merge([entry])
    assert first.entries == second.entries == {entry.key: entry for entry in entries[-65:]}
    assert not first.merge(entries)
    assert first.latest(replace(entries[0], state=ModelState.LOADING)).state is ModelState.GONE
