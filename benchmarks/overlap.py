"""How much communication the overlap hides, between two ranks with a slow link.

    sudo python benchmarks/overlap.py [--delay MS]

Each rank gets a network namespace of its own. It needs `ip` (iproute2), and for the link
`vde_switch` and `wirefilter` (Debian's vde-switch and vde-wirefilter), which unlike netem work on
any kernel. The program is a training step of an MLP whose weights are sharded and gathered.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS, WIDTH, ROWS, REPEATS = 8, 320, 4096, 15


@contextlib.contextmanager
def two_hosts(folder, delay):
    """The names of two namespaces. Each has a device of its name, at one end of the link."""
    names = [f"remelt{os.getpid()}{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:

        def ip(*words):
            subprocess.run(["ip", *words], check=True)

        def keep_running(*command):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(command, stdin=subprocess.PIPE, **quiet)
            stack.callback(process.wait)
            stack.callback(process.kill)
            time.sleep(1)  # until it has made its device
            if process.poll() is not None:
                sys.exit(f"'{' '.join(command)}' failed")

        hub = f"{folder}/hub"
        keep_running("vde_switch", "--hub", "--tap", names[0], "--sock", hub)
        keep_running("wirefilter", "-v", f"{hub}:tap://{names[1]}", "-d", str(delay))
        for rank, name in enumerate(names):
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("link", "set", name, "netns", name)
            ip("-n", name, "address", "add", f"192.0.2.{rank + 1}/24", "dev", name)
            ip("-n", name, "link", "set", name, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def run_rank(rank, folder):
    import torch
    import torch.distributed as dist
    import torch.distributed._functional_collectives as funcol
    import torch.nn.functional as F

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    def gathering(gather):
        def mlp(x, *shards):
            for shard in shards:
                x = x + F.silu(x @ gather(shard))
            return x.square().mean()

        return mlp

    def compiled(fn, **options):
        return torch.compile(fn, backend="remelt", options=options)

    eager = gathering(lambda shard: funcol.all_gather_single(shard, 0, dist.group.WORLD))
    programs = {
        "eager": eager,
        "overlap off": compiled(eager, overlap_collectives=False),
        "overlap on": compiled(eager),
        "no communication": compiled(gathering(lambda shard: shard.repeat(2, 1))),
    }
    x = torch.randn(ROWS, WIDTH)
    shards = [(torch.randn(WIDTH // 2, WIDTH) / WIDTH).requires_grad_() for _ in range(LAYERS)]
    times, gradients = {name: [] for name in programs}, {}
    for _ in range(2 + REPEATS):
        for name, program in programs.items():
            dist.barrier()
            start = time.perf_counter()
            gradients[name] = [g + 0 for g in torch.autograd.grad(program(x, *shards), shards)]
            times[name].append(time.perf_counter() - start)
    for name in ("overlap off", "overlap on"):
        torch.testing.assert_close(gradients[name], gradients["eager"])
    if rank == 0:
        ms = {name: statistics.median(samples[2:]) * 1e3 for name, samples in times.items()}
        print(*(f"{name:18}{median:7.1f} ms" for name, median in ms.items()), sep="\n")
        exposed = ms["overlap off"] - ms["no communication"]
        print(f"hidden: {(ms['overlap off'] - ms['overlap on']) / exposed:.0%} of {exposed:.1f} ms")
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--delay", type=float, default=3, help="in each direction, in ms")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        return run_rank(options.rank, options.folder)
    if missing := [tool for tool in ("ip", "vde_switch", "wirefilter") if not shutil.which(tool)]:
        return f"not installed: {', '.join(missing)}"
    if os.geteuid():
        return "only root can make network namespaces"
    with tempfile.TemporaryDirectory() as folder, two_hosts(folder, options.delay) as names:
        script = [sys.executable, Path(__file__).resolve(), "--folder", folder]
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", name, *script, "--rank", str(rank)],
                env=os.environ | {"GLOO_SOCKET_IFNAME": name},
            )
            for rank, name in enumerate(names)
        ]
        return max(abs(process.wait()) for process in ranks)


if __name__ == "__main__":
    sys.exit(main())
