"""An engine's life: closing, dropping, forking and exiting."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
import tiny

import minigen
from minigen import MinigenError, Request
from minigen.masks import masks
from minigen.models import device

ENDLESS = {"logit_bias": {1: -100}, "max_tokens": 2000}


def in_a_new_process(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", f"if True:{script}", *arguments], capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def test_any_use_of_a_closed_engine_raises(folder):
    with minigen.load(folder, max_batch=1) as engine:
        jobs = [engine.submit(Request("a", **ENDLESS)) for _ in range(2)]
        engine.step()
    engine.close()
    assert [job.result.finish_reason for job in jobs] == ["cancelled"] * 2
    uses = [
        *[lambda use=use: use("a") for use in (engine.generate, engine.stream, engine.tokenize)],
        *[lambda use=use: use([2]) for use in (engine.logits, engine.hidden_states)],
        lambda: engine.generate_batch([Request("a")]),
        lambda: asyncio.run(engine.agenerate("a")),
        lambda: engine.act("a", []),
        lambda: engine.extract("a", {"type": "string"}),
        lambda: engine.score("a", ["b"]),
        lambda: engine.submit(Request("a")),
        lambda: engine.follow(jobs[0], print),
        lambda: engine.cancel(jobs[0]),
        engine.step,
        engine.__enter__,
    ]
    for use in uses:
        with pytest.raises(MinigenError, match="closed"):
            use()


@pytest.mark.parametrize("from_a_callback", [False, True])
def test_streams_on_other_threads_end_as_cancelled(from_a_callback, engine):
    started = threading.Barrier(4)

    def read():
        with engine.stream("a", **ENDLESS) as stream:
            first = next(stream)
            started.wait()
            return first + "".join(stream), stream.result

    async def read_async():
        async with engine.stream("b", **ENDLESS) as stream:
            first = await anext(stream)
            started.wait()
            return first + "".join([piece async for piece in stream]), stream.result

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read), pool.submit(read), pool.submit(asyncio.run, read_async())]
        started.wait()
        if from_a_callback:
            engine.follow(engine.submit(Request("c", **ENDLESS)), engine.close)
        else:
            engine.close()
        for text, result in (reader.result(60) for reader in readers):
            assert (result.finish_reason, result.text) == ("cancelled", text)


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_closing_gives_back_the_weights_and_the_caches(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGEN_KERNELS", kernels)
    folder = tiny.write_model(tmp_path, hidden_size=256, intermediate_size=1024)
    before = mx.get_active_memory()
    engine = minigen.load(folder)
    engine.generate([5] * 300, max_tokens=2)
    stream = engine.stream([6] * 300, logprobs=1, **ENDLESS)
    next(stream)
    assert mx.get_active_memory() > before + 5_000_000
    engine.close()
    assert mx.get_active_memory() < before + 100_000 and mx.get_cache_memory() < 50_000_000


@pytest.mark.heavy
def test_engines_leave_no_threads(folder):
    script = """
        import asyncio, minigen, os, subprocess, sys
        def threads():
            if sys.platform == "darwin":
                return subprocess.check_output(["ps", "-M", str(os.getpid())]).count(b"\\n")
            return len(os.listdir("/proc/self/task"))
        async def main():
            closed = []
            for number in range(200):
                engine = minigen.load(sys.argv[1])
                await engine.agenerate("a", max_tokens=1)
                if number % 2:
                    engine.close()
                    closed.append(engine)
                if number in (5, 199):
                    print(threads())
        asyncio.run(main())
    """
    early, late = map(int, in_a_new_process(script, folder).split())
    assert late <= early + 3


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_a_thread_that_made_a_mask_leaves_no_native_one(folder):
    script = """
        import minigen, os, sys
        from minigen.engine import slow
        engine, slow.SECONDS_IN_STEP = minigen.load(sys.argv[1]), 0  # so each new mask gets a thread
        for number in range(10):
            engine.generate("a", constraint=minigen.Regex(f"[a-z]x[^{chr(300 + number)}]{{1,40}}"), max_tokens=8)
            if number in (0, 9):
                print(len(os.listdir("/proc/self/task")))
    """
    early, late = map(int, in_a_new_process(script, folder).split())
    assert late <= early + 1


MASKING = """
        import itertools, minigen, os, signal, sys, threading
        vocabulary = minigen.Vocabulary.from_file(sys.argv[1] + "/tokenizer.json", eos_ids=[1])
        def mask(number):
            guide = minigen.Regex(f"[a-z]+x[^{chr(300 + number)}]").compile(vocabulary)
            return guide.mask(guide.start)
"""


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a process that has opened a GPU cannot fork")
def test_a_child_that_is_forked_after_a_mask_can_answer(folder):
    script = """
        mask(0)
        if not (child := os.fork()):
            signal.alarm(60)
            with minigen.load(sys.argv[1]) as engine:
                print(engine.generate("a", constraint=minigen.Regex("[a-z]{9}")).text)
            sys.exit()
        sys.exit(os.waitpid(child, 0)[1])
    """
    assert len(in_a_new_process(MASKING + script, folder)) == 10


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a process that has opened a GPU cannot fork")
@pytest.mark.parametrize("child", ["pass", "engine.generate('a')", "list(stream)", "minigen.load(sys.argv[1])"])
def test_a_child_that_is_forked_while_its_parent_steps_never_hangs(child, folder):
    script = f"""
        import minigen, os, signal, sys
        with minigen.load(sys.argv[1]) as engine, engine.stream("a", logit_bias={{1: -99}}, max_tokens=2000) as stream:
            for _ in range(9):
                options = {{"constraint": minigen.Regex(".{{1900}}"), "max_tokens": 1900}}
                engine.follow(engine.submit(minigen.Request("a", **options)), lambda: None)
            for _ in range(5):
                if not (child := os.fork()):
                    signal.alarm(20)
                    try:
                        {child}
                    except minigen.MinigenError as error:
                        print(error)
                    sys.exit()
                assert os.waitpid(child, 0)[1] == 0
    """
    assert in_a_new_process(script, folder).count("spawn") == (0 if child == "pass" else 5)


def test_ctrl_c_ends_a_request_and_leaves_the_engine_usable(folder):
    script = """
        import minigen, os, signal, sys, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        engine = minigen.load(sys.argv[1])
        launch = engine._batch.launch
        def interrupting(*rows):
            engine._batch.launch = launch
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return launch(*rows)
        engine._batch.launch = interrupting
        try:
            engine.generate("a", logit_bias={1: -99}, max_tokens=2000)
        except KeyboardInterrupt:
            print(engine.running, engine.generate("a", max_tokens=1).finish_reason)
    """
    assert in_a_new_process(script, folder) == "0 length\n"


def test_first_requests_that_come_together_build_the_tables_once(folder, monkeypatch):
    engine, built, build = minigen.load(folder), [], masks.VocabularyIndex.__init__
    monkeypatch.setattr(
        masks.VocabularyIndex, "__init__", lambda *given: (built.append(time.sleep(0.05)), build(*given))[1]
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda prompt: engine.generate(prompt, constraint=minigen.Regex("a")), "abcdefgh"))
    assert len(built) == 1


@pytest.mark.parametrize("path", ["app/memory.max", "memory.max", "memory/app/web/memory.limit_in_bytes"])
def test_the_default_limits_respect_a_containers(path, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(device, "GROUPS", tmp_path)
    monkeypatch.setattr(device, "on_cpu", lambda: True)
    for name, text in {"own": "0::/app/web", "app/web/memory.max": "max", path: "40000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    batch = minigen.load(folder)._batch
    assert 512 * (batch.limits.kv_tokens + batch.prefixes.limit) <= 30_000_000


def test_the_process_exits_cleanly_while_a_daemon_thread_makes_masks(folder):
    script = """
        busy = threading.Event()
        def work():
            for number in itertools.count():
                mask(number)
                busy.set()
        threading.Thread(target=work, daemon=True).start()
        busy.wait()
    """
    for _ in range(5):
        in_a_new_process(MASKING + script, folder)
