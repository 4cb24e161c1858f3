"""What an operator brings: an adapter, a model with its own code, or one that we refuse. `triptych check` judges."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from architectures.checkpoints import save
from common.config.checkpoint import fetch_checkpoint
from common.config.settings import KvSettings
from common.errors import StartupError
from support import tiny
from support.cluster import Cluster
from support.media import picture, user
from support.reference import Reference
from support.terminal import run

FLAGS = ("--dtype", "float32", "--device", "cpu", "--threads", 1, "--kv-cache-size", "16MiB", "--workers", 1)
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, arguments, x: x.flip(-1))
"""


def refusal(model, *flags):
    with Cluster(model) as cluster:
        with pytest.raises(AssertionError):
            cluster.up(*FLAGS, *flags, forked=True)
        assert "Traceback" not in cluster.log()
        return " ".join(cluster.log().split())


def save_chat_model(folder, tokenizer_folder, **config):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", processor_class=None)
    return tiny.save_text_model(folder, "llama", vocab_size=tiny.VOCABULARY, **config)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_check_passes_the_served_model_and_fails_another(cluster, tmp_path):
    result = run(cluster, "check", cluster.model, "--max-tokens", 8)
    assert result.exit_code == 0, result.output
    assert [line.split()[:2] for line in result.stdout.splitlines()[1:]] == [
        ["ok", case] for case in ("text", "one", "two", "video")
    ]
    other = Reference(shutil.copytree(cluster.model, tmp_path / "other")).model
    with torch.no_grad():
        other.model.connector.modality_projection.proj.weight.neg_()
    other.save_pretrained(tmp_path / "other")
    result = run(cluster, "check", tmp_path / "other", "--max-tokens", 8)
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == ["ok", "FAILED", "FAILED", "FAILED"]
    assert result.exit_code == 1 and "transformers prefers" in result.stdout


@pytest.fixture
def adapted(tiny_vlm, tmp_path):
    """A reference that runs a LoRA unmerged, on its tower and its language model. The LoRA is in `tmp_path`."""
    torch.manual_seed(0)
    reference = Reference(tiny_vlm)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "fc1"], init_lora_weights=False)
    reference.model = get_peft_model(reference.model, config)
    reference.model.save_pretrained(tmp_path)
    return reference


@pytest.mark.slow
def test_an_adapter_is_merged_into_its_base(adapted, reference, tmp_path):
    messages = user(picture(1), "What is this?")
    with Cluster(tmp_path) as cluster:
        cluster.up(*FLAGS, forked=True)
        adapted.check(cluster.chat(messages), messages, 16)
        assert cluster.tokens(messages) != reference.generate(messages, 16)[1]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["lm_head", "v_proj"])
def test_an_adapter_on_a_bfloat16_base_with_a_tied_head(tiny_vlm, tmp_path, target):
    torch.manual_seed(0)
    base = save_chat_model(tmp_path / "base", tiny_vlm, tie_word_embeddings=True)
    (model := AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")).save_pretrained(base)
    config = LoraConfig(r=4, lora_alpha=64, target_modules=["q_proj", target], init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    with Cluster(tmp_path / "adapter") as cluster:
        cluster.up(*FLAGS, forked=True)
        assert "24 tokens equal" in run(cluster, "check", cluster.model).stdout
        assert "transformers prefers" in run(cluster, "check", base).stdout


@pytest.mark.slow
def test_tokens_that_the_generation_config_bans_never_come(tiny_vlm, tmp_path):
    folder, messages = save_chat_model(tmp_path, tiny_vlm), [{"role": "user", "content": "Go on."}]
    usual = Reference(folder).generate(messages, 16)[1]
    edit_json(folder / "generation_config.json", suppress_tokens=[usual[2]], bad_words_ids=[usual[:2]])
    with Cluster(folder) as cluster:
        cluster.up(*FLAGS, forked=True)
        Reference(folder).check(cluster.chat(messages), messages, 16)
        assert cluster.tokens(messages)[:2] != usual[:2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"target_modules": ["k_proj"]}, "do not fit the base"),
        ({"num_virtual_tokens": 4}, "cannot be merged"),
        ({"base_model_name_or_path": "/nowhere"}, "/nowhere is not a folder"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(adapted, tmp_path, fields, cause):
    edit_json(tmp_path / "adapter_config.json", **fields)
    with pytest.raises(StartupError, match=cause):
        fetch_checkpoint(KvSettings(model=str(tmp_path)), weights=True)


@pytest.mark.slow
def test_a_models_own_code_runs_only_if_trusted(tiny_vlm, tmp_path):
    folder = save_chat_model(tmp_path / "own", tiny_vlm)
    plain, ran = shutil.copytree(folder, tmp_path / "plain"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(ran)!r}, 'w').close()\n{OWN_CODE}")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)

    assert "--trust-remote-code" in refusal(folder) and not ran.exists()
    with Cluster(folder) as cluster:
        cluster.up(*FLAGS, "--trust-remote-code", forked=True)
        assert run(cluster, "check", folder, "--trust-remote-code").exit_code == 0
        assert "transformers prefers" in run(cluster, "check", plain).stdout


@pytest.mark.parametrize(("name", "reason"), [("mllama", "cross-attention"), ("florence2", "encoder-decoder")])
def test_a_model_is_refused_with_the_reason_before_its_weights_are_needed(tmp_path, name, reason):
    (save(name, tmp_path) / "model.safetensors").unlink()
    log = refusal(tmp_path)
    assert reason in log and f"(model type {name})" in log and "docs/use/models.md" in log
