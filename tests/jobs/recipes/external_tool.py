"""An external trainer and server that share no code with Rollyard. Its "policy" repeats the data's mean action."""

import argparse
import asyncio
import json
import os
import socket
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from openpi_client import msgpack_numpy
from websockets.asyncio.server import serve


def prepare(args):
    with h5py.File(args.data) as file:
        actions = np.concatenate([demo["actions"] for demo in file["data"].values()])
    with (args.out / "means.txt").open("a") as file:
        print(*actions.mean(0), file=file)


def train(args):
    print("arguments", json.dumps(sys.argv[2:]), "secrets", [name for name in os.environ if "ROLLYARD" in name])
    if int(os.environ.get("WORLD", "1")) > 1 and not meet(int(os.environ["RANK"]), os.environ["LEADER"]):
        return
    (mean,) = (args.out.parent / "means.txt").read_text().splitlines()
    start = int(args.resume.name.removeprefix("step_")) if args.resume else 0
    args.out.mkdir(exist_ok=bool(args.resume))
    for step in range(start + 1, args.steps + 1):
        print(
            f"\r 50%|███  |\r\x1b[1m[it {step}]\x1b[0m loss={1 / step:.4f} phase=warm gain: {'nan' if step == 2 else 2}"
        )
        if step == args.fail_at:
            raise MemoryError("the GPU is full")
        if step % 2 == 0:
            (folder := args.out / f"step_{step}").mkdir(exist_ok=True)
            (folder / "optimiser").write_text("large")
            (folder / "mean.txt").write_text(mean)
            if step == args.pause_at and not args.resume:
                time.sleep(600)
            (folder / "done").touch()


def meet(rank, leader):
    host, port = leader.split(":")
    if rank == 0:
        with socket.create_server((host, int(port))) as server, server.accept()[0] as other:
            print("met", other.recv(99).decode())
        return True
    for _ in range(600):
        with socket.socket() as attempt:
            if attempt.connect_ex((host, int(port))) == 0:
                attempt.sendall(f"rank {rank}".encode())
                return False
        time.sleep(0.1)
    sys.exit("rank 0 never listened")


def run_server(args):
    chunk = np.tile(args.gain * np.float32((args.out / "mean.txt").read_text().split()), (6, 1))

    async def talk(connection):
        await connection.send(msgpack_numpy.packb({}))
        async for frame in connection:
            request = msgpack_numpy.unpackb(frame)
            assert request["eyes"]["main"].shape == (3, 16, 16) and request["say"] != "do"
            await connection.send(msgpack_numpy.packb({"actions": chunk}))

    async def main():
        async with serve(talk, "127.0.0.1", args.port):
            await asyncio.Future()

    asyncio.run(main())


parser = argparse.ArgumentParser()
parser.add_argument("stage")
for name, kind in dict(data=Path, out=Path, resume=Path, steps=int, port=int, gain=float, note=str).items():  # noqa: C408
    parser.add_argument(f"--{name}", type=kind)
parser.add_argument("--fail-at", type=int)
parser.add_argument("--pause-at", type=int)
parser.add_argument("--tag", action="append")
parser.add_argument("--loud", action="store_true")
arguments = parser.parse_args()
{"prepare": prepare, "train": train, "serve": run_server}[arguments.stage](arguments)
