"""Draw the run in result/ beside the one that was rewound, as curves.png."""

import matplotlib.pyplot as plt

import treadle

figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for label, log in (("at first", "result/log.1.jsonl"), ("rewound, with a skip", "result")):
    rows = list(treadle.read_log(log))
    for panel, key in zip(panels, ("main/loss", "validation/main/loss"), strict=True):
        points = [(row["iteration"], row[key]) for row in rows if key in row]
        panel.semilogy(*zip(*points, strict=True), label=label)
        panel.set(title=key, xlabel="iteration")
panels[1].legend()
figure.savefig("curves.png", dpi=100)
