"""Serves live clients that join, send frames at their own pace and leave, with one Stream for all of them.

Each client has a row. A tick steps only the rows whose clients have sent a frame, so idle ones cost nothing.
"""

import argparse
import random
import time

import torch
from torch import Tensor, nn

import fused_rnn


class Server:
    """For a second thread, `copy.copy` of the Stream gives more rows on the same weights."""

    def __init__(self, layer: nn.Module, capacity: int, precision: str) -> None:
        self.stream = fused_rnn.Stream(layer, capacity, precision)
        self.free_rows = list(range(capacity))
        self.row_of: dict[int, int] = {}

    def join(self, client: int) -> None:
        self.row_of[client] = self.free_rows.pop()
        self.stream.reset(self.row_of[client])

    def leave(self, client: int) -> None:
        self.free_rows.append(self.row_of.pop(client))

    def step(self, frames: dict[int, Tensor]) -> dict[int, Tensor]:
        outputs = self.stream(torch.stack(list(frames.values())), rows=[self.row_of[c] for c in frames])
        return dict(zip(frames, outputs, strict=True))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--precision", choices=["float32", "tf32", "bfloat16", "int8"], default="float32")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    layer = fused_rnn.GRU(40, 256, num_layers=2)
    server = Server(layer, capacity=32, precision=options.precision)

    recordings = [torch.randn(random.randint(10, 100), 40) for _ in range(options.clients)]
    waiting, replies = list(range(options.clients)), [[] for _ in recordings]
    start = time.perf_counter()
    while waiting or server.row_of:
        if waiting and server.free_rows and random.random() < 0.2:
            server.join(waiting.pop())
        frames = {c: recordings[c][len(replies[c])] for c in server.row_of if random.random() < 0.125}
        for client, output in server.step(frames).items() if frames else ():
            replies[client].append(output)
            if len(replies[client]) == len(recordings[client]):
                server.leave(client)
    seconds = time.perf_counter() - start

    pairs = zip(replies, recordings, strict=True)
    difference = max(((torch.stack(got) - layer(sent)[0]).abs().max() for got, sent in pairs), default=0)
    print(f"{options.clients} clients, {sum(map(len, replies)) / seconds:,.0f} frames a second")
    print(f"Against each client's recording run whole: largest difference {difference:.1e}")


if __name__ == "__main__":
    main()
