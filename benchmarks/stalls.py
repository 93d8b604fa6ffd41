"""Whether a call with new sizes takes longer than the same call repeated. `shapes.py --stalls` runs this.

Each model is called as its application would, through the drop-ins, with 100 sizes and an empty cache. The
files that are not on huggingface.co or in a wheel are made in the models' folder by:

    pip install optimum-onnx==0.1.0 'transformers==4.57.*' onnxscript
    convert() { optimum-cli export onnx -m $1 --task $2-with-past $3_optimum; }
    convert HuggingFaceTB/SmolLM2-135M-Instruct text-generation smollm2
    convert google-t5/t5-small text2text-generation t5
    convert openai/whisper-tiny automatic-speech-recognition whisper
    python -c "import torch, transformers; torch.onnx.export(
        transformers.Wav2Vec2ForCTC.from_pretrained('facebook/wav2vec2-base-960h'), (torch.randn(2, 16000),),
        'wav2vec2_dynamo.onnx', dynamic_shapes=({0: 'batch', 1: 'samples'},))"
"""

import functools
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np
from applications import Case, fetch, new_process
from language_sides import timed

from weldnn.compat import onnxruntime, tflite
from weldnn.module import cache

SIZES = 100
REPEATS = 3
JUDGED_CALLS = 8


def generations(session, random):
    """Prompts of many lengths, each with an empty past, and a few tokens after each."""
    inputs, names = (
        {info.name: info for info in session.get_inputs()},
        [info.name for info in session.get_outputs()],
    )

    def empty_past(info):
        return np.zeros([1, *(size if isinstance(size, int) else 0 for size in info.shape[1:])], np.float32)

    for length in [40, *random.permutation(range(1, 40))]:
        feed = {name: empty_past(info) for name, info in inputs.items() if name.startswith("past_key_values")}
        if states := inputs.get("encoder_hidden_states"):
            # Whisper's encoder always gives 1,500 frames. T5's, which takes a mask, gives one for each token.
            frames = length + 3 if "encoder_attention_mask" in inputs else 1500
            feed[states.name] = random.standard_normal((1, frames, states.shape[2]), np.float32)
            feed["encoder_attention_mask"] = np.ones((1, frames), np.int64)
        for past, count in [(0, length), *((length + step, 1) for step in range(3))]:
            feed |= {
                "input_ids": random.integers(0, 30000, (1, count)),
                "attention_mask": np.ones((1, past + count), np.int64),
                "position_ids": np.arange(past, past + count)[None],
                "use_cache_branch": np.array([past > 0]),
            }
            outputs = yield {name: feed[name] for name in inputs}
            for name, output in zip(names, outputs):
                # Only the first call gives the keys and values of the encoder's frames.
                if name.startswith("present") and output.size:
                    feed[name.replace("present", "past_key_values")] = output


def clips(session, random):
    for samples in [48000, *random.permutation(range(8000, 48000, 331))]:
        yield {session.get_inputs()[0].name: random.standard_normal((1, samples), np.float32)}


def frames(_, random):
    """openwakeword's first two frames have 1,280 and 1,760 samples, and a caller may pass any number."""
    for samples in [1280, 1760, 12000, *random.permutation(range(1281, 12000, 97))]:
        yield (1000 * random.standard_normal((1, samples))).astype(np.float32)


# For each model: its file, its calls, and where to fetch it from, if anywhere.
MODELS = {
    "smollm2": ("smollm2_optimum/model.onnx", generations, None),
    "t5": ("t5_optimum/decoder_model_merged.onnx", generations, None),
    "whisper": ("whisper_optimum/decoder_model_merged.onnx", generations, None),
    "xenova-whisper": (
        "xenova_whisper_decoder_merged.onnx",
        generations,
        ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
    ),
    "wav2vec2": ("wav2vec2_dynamo.onnx", clips, None),
    "openwakeword": (
        "melspectrogram.tflite",
        frames,
        ("openwakeword==0.5.1", "openwakeword/resources/models/melspectrogram.tflite"),
    ),
}


def opened(path, threads, is_ours):
    """The session or the interpreter, and a function from a feed to the list of outputs."""
    if path.suffix == ".onnx":
        import onnxruntime as peer

        engine = onnxruntime if is_ours else peer
        options = engine.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = engine.InferenceSession(str(path), options)
        return session, functools.partial(session.run, None)
    from ai_edge_litert import interpreter as peer

    interpreter = (tflite if is_ours else peer).Interpreter(str(path), num_threads=threads)
    source, result = (
        details[0]["index"] for details in (interpreter.get_input_details(), interpreter.get_output_details())
    )

    def run(feed):
        interpreter.resize_tensor_input(source, feed.shape, strict=True)
        interpreter.allocate_tensors()
        interpreter.set_tensor(source, feed)
        interpreter.invoke()
        return [interpreter.get_tensor(result)]

    return interpreter, run


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def measure(name, path, threads, is_ours):
    """The first results, and a row for each call: its seconds, those of a repeat, megabytes and programs."""
    with tempfile.TemporaryDirectory() as os.environ["WELDNN_CACHE_DIR"]:
        session, run = opened(path, threads, is_ours)
        calls, outputs = MODELS[name][1](session, np.random.default_rng(0)), None
        results, rows = [], []
        for number in range(SIZES if is_ours else JUDGED_CALLS):
            feed = calls.send(outputs)
            seconds, outputs = timed(run, feed)
            steady = statistics.median(timed(run, feed)[0] for _ in range(REPEATS))
            rows.append((seconds, steady, resident_megabytes(), cache.info().entries))
            results += [outputs[0].flat[::7]] if number < JUDGED_CALLS else []
        return np.concatenate(results), np.array(rows).T


def report(folder, words, threads):
    """Prints what each model does, and gives whether all are right, never stall and keep their memory."""
    holds = True
    for name in (name for name in MODELS if any(word in name for word in words)):
        file, _, origin = MODELS[name]
        if not (path := folder / file).exists():
            if origin is None:
                print(f"{name}: {path} is missing; see benchmarks/stalls.py")
                holds = False
                continue
            fetch(Case(file, *origin), path)
        holds &= compare(name, path, threads)
    return holds


def compare(name, path, threads):
    with new_process() as theirs, new_process() as ours:
        expected, (their_new, their_steady, _, _) = theirs.submit(
            measure, name, path, threads, False
        ).result()
        actual, (new, steady, megabytes, programs) = ours.submit(measure, name, path, threads, True).result()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    ratios = new[1:] / steady[1:]
    worst = 1 + ratios.argmax()
    early, late = (half.max() for half in np.array_split(megabytes[1:], 2))
    speeds = [a[1:].sum() / b[1:JUDGED_CALLS].sum() for a, b in ((their_new, new), (their_steady, steady))]
    print(f"{name}: the first call took {new[0]:.3g} s; relative error {error:.1g}")
    print(f"  against its own engine: {speeds[0]:.2f}x for new sizes, {speeds[1]:.2f}x for repeats")
    print(
        f"  a new size takes {np.median(ratios):.2f} times a repeat; at worst {ratios.max():.2f},"
        f" in call {worst}: {new[worst] * 1e3:.3g} ms against {steady[worst] * 1e3:.3g} ms"
    )
    print(f"  programs: {programs[0]:.0f} after one call, {programs[-1]:.0f} after {SIZES}")
    print(f"  memory: at most {early:.0f} MB in the first half of the calls, {late:.0f} MB in the second")
    return error <= 1e-4 and ratios.max() <= 2 and programs[0] == programs[-1] and late <= 1.05 * early
