"""The published network as plain dense PyTorch: the oracle of the tests, and the peer of the benchmark."""

import copy

import torch
from torch import nn
from torch.nn import functional


class DenseNetwork(nn.Module):
    """Shares the weights of a `PaperNetwork`."""

    def __init__(self, network, settings):
        super().__init__()
        self.sketch_projection, self.feature_projection, self.feature_encoder = (
            network.sketch_projection,
            network.feature_projection,
            network.feature_encoder,
        )
        self.layers, self.norms, self.output = network.layers, copy.deepcopy(network.norms), network.output
        self.codes, self.width, self.settings = network.codes.long(), network.width, settings

    def build_item_sketches(self, items):
        """[items, buckets] of zeros and ones."""
        return torch.zeros(len(items), self.output.out_features).scatter_(1, self.codes[items], 1)

    def build_prefix_sketches(self, stays, rows):
        """[prefixes, 3 * buckets]: the first item, the previous item, and the decayed sum of those between."""
        sketches = torch.zeros(len(rows), 3, self.output.out_features)
        for prefix, row in enumerate(rows):
            trip = stays.items[row - stays.prefix_lengths[row] : row]
            for slot, items in enumerate([trip[:1], trip[-1:], trip[1:-1][-self.settings.history :]]):
                for item in items:
                    sketches[prefix, slot] *= self.settings.decay
                    if 0 <= item < len(self.codes):
                        sketches[prefix, slot, self.codes[item]] += 1
        return functional.normalize(sketches.unflatten(2, (-1, self.width)), dim=3).flatten(1)

    def compute_log_sketch(self, stays, prefixes):
        side = self.feature_encoder(torch.from_numpy(prefixes.numeric), torch.from_numpy(prefixes.categorical))
        state, shortcut = (
            self.build_prefix_sketches(stays, prefixes.rows) @ self.sketch_projection + self.feature_projection(side)
        ).chunk(2, 1)
        state = first_state = self.norms[0](functional.leaky_relu(state))
        for number, layer in enumerate(self.layers, 1):
            state = self.norms[number](functional.leaky_relu(layer(state) + (shortcut if number < 3 else first_state)))
        return self.output(state).unflatten(1, (-1, self.width)).log_softmax(2).flatten(1)

    def compute_loss(self, stays, prefixes):
        """The mean over prefixes."""
        targets = self.build_item_sketches(torch.from_numpy(stays.items[prefixes.rows]).long())
        return -(self.compute_log_sketch(stays, prefixes) * targets).sum(1).mean() / self.codes.shape[1]

    def build_decoder(self):
        return self.build_item_sketches(torch.arange(len(self.codes)))

    def score_items(self, stays, prefixes, decoder):
        """[prefixes, items]: the geometric mean of each item's buckets."""
        return (functional.linear(self.compute_log_sketch(stays, prefixes), decoder) / self.codes.shape[1]).exp()
