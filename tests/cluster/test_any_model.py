"""Models that we have no decoder or no adapter for, through a whole cluster. Greedy float32 tokens equal transformers'.

`make sweep-models` tries the other architectures.
"""

import os
import signal

import pytest
import torch

from architectures.checkpoints import save
from support.clips import audio, audio_part, moving, tones, video, video_part
from support.cluster import ALWAYS_HAND_OFF, Cluster
from support.documents import document_part, numbered
from support.media import picture, user
from support.reference import Reference
from support.templates import published

REPLY = {"role": "assistant", "content": [{"type": "text", "text": "A pattern."}]}
IMAGES = (
    user(picture(1, (330, 170)), "What is this?"),
    user(picture(2, (330, 170)), "What is this?"),
    user(picture(3, (90, 300)), "Compare it with", picture(1, (330, 170)), picture(4, (200, 200))),
    [*user(picture(5)), REPLY, *user(picture(6, (300, 100)), "And this?")],
)
VIDEOS = tuple(user(video_part(video(moving(4, seed=seed), fps=2)), "What moves?") for seed in (1, 2))
SOUNDS = tuple(user(audio_part(audio(tones(2.013, seed=seed))), "What is this?") for seed in (1, 2))
FLAGS = ("--dtype", "float32", "--device", "cpu", "--threads", 1, "--chunk-tokens", 50, "--kv-cache-size", "64MiB")


class Model:
    """Its first two conversations differ only in their media."""

    conversations = IMAGES
    template = None
    flags = ()

    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        folder = save(cls.name, tmp_path_factory.mktemp(cls.name))
        if cls.template:
            (folder / "chat_template.jinja").write_text(published(cls.template))
        with Cluster(folder) as cluster:
            cluster.up(*FLAGS, *ALWAYS_HAND_OFF, "--node-wait-s", 200, *cls.flags, forked=True)
            yield cluster

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, cluster):
        return Reference(cluster.model)

    def test_cold_warm_and_in_a_batch(self, cluster, reference):
        chats = (*self.conversations, user("Only text."))
        for messages in chats:
            reference.check(cluster.chat(messages), messages, 16)
        cluster.settle()
        encoded = cluster.count("encode", "pieces_encoded")
        for messages, completion in zip(chats, cluster.chat_at_once(chats, 16), strict=True):
            reference.check(completion, messages, 16)
        cluster.settle()
        assert cluster.count("encode", "pieces_encoded") == encoded
        assert cluster.tokens(chats[0]) != cluster.tokens(chats[1])

    def test_a_later_turn_begins_from_the_cache(self, cluster, reference):
        first = [*self.conversations[0], REPLY, *user("More? " * 20)]
        later, tokens = [*first, REPLY, *user("And then?")], cluster.chat(first)["usage"]["prompt_tokens"]
        completion = cluster.chat(later)
        reference.check(completion, later, 16)
        assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] > tokens - 100

    def test_typed_control_tokens_stay_text(self, cluster, reference):
        specials = {id_: token.content for id_, token in reference.tokenizer.added_tokens_decoder.items()}

        def controls(text):
            messages = user(self.conversations[0][0]["content"][0], text)
            return [id_ for id_ in cluster.chat(messages, 1)["prompt_token_ids"] if id_ in specials]

        assert controls("".join(specials.values())) == controls("plain")

    def test_an_answer_goes_on_when_its_decode_node_dies(self, cluster, reference):
        messages, victim = self.conversations[-1], cluster.node("decode")
        with cluster.stream(messages, 300, ignore_eos=True) as chunks:
            first = [next(chunks) for _ in range(5)]
            os.kill(victim["pid"], signal.SIGKILL)
            tokens = [token for chunk in (*first, *chunks) for token in chunk["choices"][0].get("token_ids", [])]
        assert cluster.metric("failovers_total", cause="decode") == 1
        reference.check_tokens(tokens, messages, 300, eos_token_id=None)
        cluster.settle()

    def differs(self, cluster, wrong):
        return wrong.generate(self.conversations[0], 16)[1] != cluster.tokens(self.conversations[0])


class TestQwen35(Model):
    name, template, conversations = "qwen3_5", "qwen3_5_nothink", IMAGES + VIDEOS

    def test_the_comparison_notices_a_lost_recurrent_state(self, cluster):
        def forget(_model, _arguments, out):
            for layer in out.past_key_values.layers:
                for state in getattr(layer, "recurrent_states", {}).values():
                    state.zero_()

        wrong = Reference(cluster.model)
        wrong.model.register_forward_hook(forget)
        assert self.differs(cluster, wrong)

    @pytest.mark.slow
    def test_on_a_worker_that_must_preempt(self, cluster, reference):
        chats = IMAGES[:2] * 3
        with cluster.with_worker("--chunk-tokens", 50, "--kv-cache-size", "1MiB") as worker:
            for messages, completion in zip(chats, worker.chat_at_once(chats, 200), strict=True):
                reference.check(completion, messages, 200)
            worker.settle()
            assert worker.count("worker", "preemptions")


@pytest.mark.slow
class TestQwen35WithNoAdapter(Model):
    name, conversations, flags = "qwen3_5_moe", IMAGES + VIDEOS, ("--family", "general")


class Gemma(Model):
    def test_the_comparison_notices_a_lost_window(self, cluster):
        wrong = Reference(cluster.model)
        wrong.model.config.text_config.sliding_window = 4096
        assert self.differs(cluster, wrong)


class GemmaBothWays(Gemma):
    def test_the_comparison_notices_causal_attention_in_an_image(self, cluster):
        wrong = Reference(cluster.model)
        inputs = wrong.inputs

        def untyped(*arguments):
            return {name: value * 0 if "type_ids" in name else value for name, value in inputs(*arguments).items()}

        wrong.inputs = untyped
        assert self.differs(cluster, wrong)


@pytest.mark.slow
class TestGemma3(GemmaBothWays):
    name = template = "gemma3"


@pytest.mark.slow
class TestLargeGemma4(GemmaBothWays):
    name, template, conversations = "gemma4_large", "gemma4", IMAGES + VIDEOS

    def test_it_takes_no_sound_although_its_template_does(self, cluster):
        assert "takes only text, image, video" in cluster.post(SOUNDS[0]).text


class TestSmallGemma4(Gemma):
    name, template, conversations = "gemma4", "gemma4", SOUNDS + VIDEOS + IMAGES

    def test_the_comparison_notices_lost_per_layer_inputs(self, cluster):
        wrong = Reference(cluster.model)
        with torch.no_grad():
            wrong.model.get_decoder().embed_tokens_per_layer.weight.zero_()
        assert self.differs(cluster, wrong)

    def test_a_pdfs_pages_are_images(self, cluster):
        cluster.settle()
        before = cluster.count("encode", "pieces_encoded")
        cluster.chat(user(document_part(numbered(3))), 1)
        cluster.settle()
        assert cluster.count("encode", "pieces_encoded") == before + 3

    def test_processor_options(self, cluster, reference):
        options = {"mm_processor_kwargs": {"max_soft_tokens": 140}}
        reference.check(cluster.chat(IMAGES[0], **options), IMAGES[0], 16, **options)
        assert "has no max_tiles" in cluster.post(IMAGES[0], mm_processor_kwargs={"max_tiles": 2}).text


@pytest.mark.slow
class TestInternVl(Model):
    name = "internvl"


@pytest.mark.slow
class TestMistral3(Model):
    name = "mistral3"


@pytest.mark.slow
class TestLlavaOnevision(Model):
    name = "llava_onevision"


@pytest.mark.slow
class TestQwen2Vl(Model):
    name, template, conversations = "qwen2_vl", "qwen2_5_vl", IMAGES + VIDEOS


@pytest.mark.slow
class TestLlavaNextVideo(Model):
    name, conversations = "llava_next_video", VIDEOS


@pytest.mark.slow
class TestAudioFlamingo3(Model):
    name, conversations = "audioflamingo3", SOUNDS

    def test_a_long_sound_stays_whole(self, cluster, reference):
        messages = user(audio_part(audio(tones(45))), "What is this?")
        reference.check(cluster.chat(messages), messages, 16)


@pytest.mark.slow
class TestQwenOmni(Model):
    name, conversations = "qwen2_5_omni_thinker", SOUNDS + IMAGES[:1] + VIDEOS

    def test_frames_keep_their_times_at_another_rate(self, cluster, reference):
        messages, options = user(video_part(video(moving(16), fps=2))), {"mm_processor_kwargs": {"fps": 1}}
        reference.check(cluster.chat(messages, **options), messages, 16, **options)
