"""Fine-tunes a small network on the cores that serve a tuned model, within that model's SLO.

export OMP_WAIT_POLICY=PASSIVE TVM_THREAD_POOL_SPIN_COUNT=0
python examples/train_beside_serving.py TUNED_DIR SLO_MS CALLS_A_SECOND [SECONDS]
"""

import random
import sys
import threading
import time

import numpy as np
import torch

from trimfleet.client.gate import Gate
from trimfleet.runtime import load

folder, slo_ms, rate = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
seconds = float(sys.argv[4]) if sys.argv[4:] else 20.0
model = load(folder)
inputs = {port.name: np.ones(port.shape, port.dtype) for port in model.manifest.inputs}

head = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10))
optimiser = torch.optim.SGD(head.parameters(), lr=0.05)
features = torch.randn(4096, 512)
labels = features[:, :10].argmax(dim=1)


def train(batch: int) -> float:
    rows = torch.randint(len(features), (batch,))
    loss = torch.nn.functional.cross_entropy(head(features[rows]), labels[rows])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()


gate = Gate(model, slo_ms=slo_ms)
largest = gate.calibrate(inputs, train, (16, 64, 256, 1024, 4096), rate=rate)
print(f"batches of up to {largest} fit")


def serve() -> None:
    """In place of a real server's requests."""
    arrived = began = time.monotonic()
    while (arrived := arrived + random.expovariate(rate)) < began + seconds:
        time.sleep(max(0.0, arrived - time.monotonic()))
        gate.run(inputs, arrived=arrived)
    gate.close()


threading.Thread(target=serve, daemon=True).start()
trained = 0
for batch in gate.steps():
    gate.train(train, batch)
    trained += batch
print(f"trained on {trained} examples; {gate.misses} of {gate.calls} calls missed the SLO")
