import csv

import torch

from data_prep import ShardReader
from pipeline.analyze import AnalysisRequest, analyze
from tests.convert.samples import save


def analysed(model, data, folder, **settings):
    """The folder that holds the analysis of `model`."""
    request = AnalysisRequest(model=save(model, folder / "model"), data=data, out=folder / "analysis", **settings)
    analyze(request)
    return request.out


def rows(path):
    def parsed(text):
        try:
            return float(text)
        except ValueError:
            return text

    with path.open(encoding="utf-8") as file:
        return [{key: parsed(text) for key, text in row.items()} for row in csv.DictReader(file)]


def first_sequences(data, count):
    return torch.from_numpy(ShardReader(data, "val").read(range(count)))
