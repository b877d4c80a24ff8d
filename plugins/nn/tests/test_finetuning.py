"""Fine-tuning against `transformers` and `peft`, and runs that hold only adapters."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import kernelry as kr
import kernelry_nn as nn
from kernelry_nn.decoder.adapters import add_adapters
from kernelry_nn.text.messages import UNLEARNT, Message
from kernelry_nn.text.pretrained import Conventions, PretrainedTokenizer
from kernelry_nn.text.templated import templated_rows

pytestmark = pytest.mark.usefixtures("on_cpu")

LORA = "--lora", "--rank", 2
SHADER_BACKENDS = "opencl", "vulkan", "webgpu", "webgl", "opengl"
PLAIN_STEP = "--optimizer", "sgd", "--steps", 1, "--batch-size", 1, "--learning-rate", 5


def logged(folder, field="loss"):
    return [json.loads(line)[field] for line in (folder / "log.jsonl").read_text().splitlines()]


def lesson(base, dialogue):
    """The tokens of a conversation, and labels that count each reply and its end."""
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    pieces = [tokenizer.bos_token if tokenizer.chat_template else ""]
    for question, reply in zip(dialogue[::2], dialogue[1::2], strict=True):
        if tokenizer.chat_template:
            pieces[-1] += f"<|im_start|>user\n{question['content']}<|im_end|>\n"
            pieces[-1] += "<|im_start|>assistant\n"
            pieces += [f"{reply['content']}<|im_end|>", "\n"]
        else:
            pieces[-1] += f"User: {question['content']}\nAssistant:"
            pieces += [f" {reply['content']}<|endoftext|>", ""]
    parts = [tokenizer.encode(piece) for piece in pieces[:-1]]
    labels = [token if n % 2 else -100 for n, part in enumerate(parts) for token in part]
    tokens = [token for part in parts for token in part]
    return {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([labels])}


def reference(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_takes_the_step(run, before, after, inputs, rate):
    """The first step of SGD is the clipped gradient and the decay, times the learning rate."""
    import torch

    loss = before(**inputs).loss
    loss.backward()
    trained = {name: x for name, x in before.named_parameters() if x.grad is not None}
    norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
    assert logged(run) == pytest.approx([loss.item()], rel=1e-5)
    assert logged(run, "gradient_norm") == pytest.approx([norm.item()], rel=1e-4)
    for name, x in trained.items():
        gradient = (x - after.get_parameter(name)) / rate - 0.01 * (x.ndim > 1) * x
        np.testing.assert_allclose(gradient.detach(), x.grad, atol=5e-6, err_msg=name)


def test_the_loss_and_the_gradients_are_those_of_transformers(
    command, pretrained, family, dialogue, dialogue_file, tmp_path
):
    base, run = pretrained(family), tmp_path / "run"
    command("finetune", base, dialogue_file, "--out", run, *PLAIN_STEP)
    command("export", run, "--out", tmp_path / "after")
    after = reference(tmp_path / "after")
    assert_takes_the_step(run, reference(base), after, lesson(base, dialogue), 0.5)


def test_the_loss_and_the_gradients_of_adapters_are_those_of_peft(
    command, pretrained, family, dialogue, dialogue_file, tmp_path
):
    peft, base = pytest.importorskip("peft"), pretrained(family)
    first, run = tmp_path / "first", tmp_path / "run"
    # After a step neither half of an adapter is zero, and a decoder goes on with those it has.
    command("finetune", base, dialogue_file, "--out", first, *LORA, *PLAIN_STEP)
    command("export", first, "--out", tmp_path / "before", "--adapter")
    before = peft.PeftModel.from_pretrained(reference(base), tmp_path / "before", is_trainable=True)
    if family == "gpt2":
        inputs = lesson(base, dialogue)
        found = nn.load(first).model(kr.asarray(inputs["input_ids"].int().numpy())).numpy()
        np.testing.assert_allclose(found, before(**inputs).logits.detach(), atol=1e-4)
        assert before(**inputs).loss < logged(first)[0]
        return
    command("finetune", first, dialogue_file, "--out", run, "--lora", "--recompute", *PLAIN_STEP)
    command("export", run, "--out", tmp_path / "after", "--adapter")
    after = peft.PeftModel.from_pretrained(reference(base), tmp_path / "after")
    assert_takes_the_step(run, before, after, lesson(base, dialogue), 0.5)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", LORA), ("qwen2", LORA), ("llama", (*LORA, "--quantize", "q4_0")), ("qwen3", ())],
)
def test_a_resumed_run_reaches_the_same_weights(
    command, pretrained, family, options, text_file, tmp_path, monkeypatch
):
    def finetune(name, *more):
        arguments = "--out", tmp_path / name, "--steps", 4, "--save-every", 2, "--context", 16
        return command("finetune", pretrained(family), text_file, *arguments, *options, *more)

    def failing_at_step_3(settings, step, rate_at=nn.Settings.learning_rate_at):
        if step == 3:
            raise kr.OutOfMemoryError("no room")
        return rate_at(settings, step)

    assert "as plain text" in finetune("whole")
    with monkeypatch.context() as patch, pytest.raises(kr.OutOfMemoryError):
        patch.setattr(nn.Settings, "learning_rate_at", failing_at_step_3)
        finetune("parts")
    assert "from step 2" in finetune("parts", "--resume")
    whole, parts = (tmp_path / name / "model.safetensors" for name in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()
    if options:
        assert all(2 in x.shape for x in safetensors.numpy.load_file(whole).values())


def test_adapters_over_packed_weights_learn_their_replies(
    command, pretrained, dialogue, dialogue_file, tmp_path
):
    base, run = tmp_path / "base.gguf", tmp_path / "run"
    command("export", pretrained("llama"), "--out", base, "--quantize", "Q8_0")
    options = "--lora", "--steps", 60, "--learning-rate", 0.01, "--batch-size", 1
    command("finetune", base, dialogue_file, "--out", run, *options)
    assert nn.load(run).model.tensors()["blocks.0.up.weight"].format == "Q8_0"
    output = command("generate", run, "--prompt", dialogue[0]["content"], "--temperature", 0)
    assert output == "the cat?\nsat on a mat\n"


@pytest.mark.parametrize(
    "backend",
    ["cpu", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in SHADER_BACKENDS)],
    indirect=True,
)
@pytest.mark.parametrize("precision", ["float32", "mixed", "bfloat16"])
def test_adapters_over_packed_weights_train_alike_everywhere(pretrained, precision, backend):
    def steps(precision):
        model = nn.load(pretrained("llama"), quantize="Q4_0").model
        add_adapters(model, 2, np.random.default_rng(0))
        trainer = nn.Trainer(model, nn.Settings(precision=precision))
        return [list(map(float, trainer.step([batch], 0.01))) for _ in range(2)]

    tokens = np.random.default_rng(0).integers(0, 288, (2, 9))
    batch = nn.Batch(tokens[:, :-1], tokens[:, 1:])
    with kr.use_backend("cpu"):
        expected = steps("float32")
    tolerance = {"float32": 1e-3, "mixed": 1e-2, "bfloat16": 5e-2}[precision]
    np.testing.assert_allclose(steps(precision), expected, rtol=tolerance)


def test_a_run_finds_its_base_after_a_move_and_notices_a_change(
    command, pretrained, dialogue_file, tmp_path
):
    base = shutil.copytree(pretrained("llama"), tmp_path / "here" / "base")
    command("finetune", base, dialogue_file, "--out", base.parent / "run", *LORA, "--steps", 1)
    there = base.parent.rename(tmp_path / "there")
    run, expected = there / "run", nn.load(there / "run").model.arrays()
    base = (there / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(nn.CheckpointError, match=r"only adapters.*here.base is missing"):
        nn.load(run)
    with pytest.raises(nn.CheckpointError, match="has changed: its weights"):
        command("finetune", pretrained("qwen2"), dialogue_file, "--out", run, "--resume")
    command("finetune", base, dialogue_file, "--out", run, "--resume")
    np.testing.assert_equal(nn.load(run).model.arrays(), expected)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(nn.CheckpointError, match="has changed: its settings"):
        nn.load(run)


def test_a_base_that_is_a_run_is_not_replaced_and_must_not_train_on(
    command, trained, text_file, tmp_path
):
    run = tmp_path / "run"
    command("finetune", trained, text_file, "--out", run, *LORA, "--steps", 1)
    with pytest.raises(nn.CheckpointError, match="is the base of"):
        command("finetune", run, text_file, "--out", trained, "--overwrite")
    command("train", text_file, "--out", trained, "--resume", "--steps", 7)
    with pytest.raises(nn.CheckpointError, match="has changed"):
        nn.load(run)


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("--quantize", "Q8_0"), "need --lora"), (("--context", 129), "sees only 128")],
)
def test_finetune_names_what_it_cannot_do(command, pretrained, text_file, tmp_path, options, cause):
    with pytest.raises(kr.InvalidArgumentError, match=cause):
        command("finetune", pretrained("llama"), text_file, "--out", tmp_path / "run", *options)
    assert not (tmp_path / "run").exists()


def test_records_of_text_are_learnt_as_that_text(command, first_run, text, tmp_path):
    lines = text.splitlines()
    (tmp_path / "a.txt").write_text("".join(f"{line}\n\n" for line in lines), "utf-8")
    (tmp_path / "b.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))
    for name in "a.txt", "b.jsonl":
        command("finetune", first_run, tmp_path / name, "--out", tmp_path / name[0], "--steps", 2)
    assert logged(tmp_path / "a") == logged(tmp_path / "b")
    assert not nn.load(tmp_path / "b").chat


def test_a_table_is_not_taken_for_plain_text(command, first_run, tmp_path):
    (tmp_path / "chats.csv").write_text("question,answer\ncat?,Meow\n" * 20)
    with pytest.raises(nn.TextError, match="is a table"):
        command("finetune", first_run, tmp_path / "chats.csv", "--out", tmp_path / "run")


def spelt(template, *turns):
    """For each row, its text and the part of it that is learnt."""
    inner = nn.BytePairTokenizer.fit([""], 257)._inner
    tokenizer = PretrainedTokenizer(inner, Conventions(template, {"end": "<|endoftext|>"}, (0,)))
    rows = templated_rows([Message(*turn) for turn in turns], tokenizer)
    texts = [(tokenizer.decode(x), tokenizer.decode(y[y != -100])) for x, y in rows]
    return [tuple(text.replace("<|endoftext|>", "$") for text in pair) for pair in texts]


def template(turn):
    start = "{% if add_generation_prompt %}a:{% endif %}"
    return "{% for m in messages %}{{ m.role[0] }}:" + turn + "{{ end }} {% endfor %}" + start


def test_only_the_replies_to_learn_and_their_ends_are_targets():
    turns = ("user", "1"), (UNLEARNT, "2"), ("tool", "3"), ("assistant", "4"), ("user", "5")
    assert spelt(template("{{ m.content }}"), *turns, ("assistant", "6"), ("user", "7")) == [
        ("u:1$ a:2$ u:<tool_response>3</tool_response>$ a:4$ u:5$ a:6", "4$6$")
    ]


def test_a_template_that_forgets_earlier_thoughts_gives_a_row_a_reply():
    forgetful = template("{{ m.content if loop.last else m.content.split('!')[-1] }}")
    turns = ("user", "1"), ("assistant", "hm!2"), ("user", "3"), ("assistant", "oh!4")
    assert spelt(forgetful, *turns) == [
        ("u:1$ a:hm!2", "hm!2$"),
        ("u:1$ a:2$ u:3$ a:oh!4", "oh!4$"),
    ]


def test_a_template_that_knows_tools_spells_them_its_own_way():
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.x }})"
    own = "{{ tools[0].name }} " + template("{{ m.content }}" + calls + "{% endfor %}")
    call = 'Wait\n<tool_call>{"name": "f", "arguments": {"x": 2}}</tool_call>'
    turns = ("tools", '[{"name": "f"}]'), ("user", "1"), ("assistant", call)
    assert spelt(own, *turns) == [("f u:1$ a:Waitf(2)", "Waitf(2)$")]
