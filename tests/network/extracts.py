"""Small OpenStreetMap files. Node 23 lies in column 2 and row 3 of a grid of about 100 m."""

from xml.sax.saxutils import quoteattr

from mobility import read_network


def make_way(number, nodes, **tags):
    refs = "".join(f'<nd ref="{node}"/>' for node in nodes)
    return f'<way id="{number}">{refs}{_format_tags({"highway": "residential", **tags})}</way>'


def make_restriction(kind, start, via, end, **tags):
    """`via` is a node, or a list of ways."""
    roles = [("way", each, "from") for each in (start if isinstance(start, list) else [start])]
    roles += [("way", each, "via") for each in via] if isinstance(via, list) else [("node", via, "via")]
    members = "".join(f'<member type="{a}" ref="{b}" role="{c}"/>' for a, b, c in [*roles, ("way", end, "to")])
    return f'<relation id="1">{members}{_format_tags({"type": "restriction", "restriction": kind, **tags})}</relation>'


def make_node(number, **tags):
    column, row = divmod(abs(number), 10)
    return f'<node id="{number}" lon="{column / 1000}" lat="{row / 1000}">{_format_tags(tags)}</node>'


def make_document(*elements):
    return f'<?xml version="1.0" encoding="UTF-8"?><osm version="0.6">{"".join(elements)}</osm>'


def read_osm(directory, *elements, **options):
    """Adds the nodes 1 to 99, but for those given."""
    given = "".join(elements)
    nodes = (make_node(number) for number in range(1, 100) if f'<node id="{number}"' not in given)
    (directory / "map.osm").write_text(make_document(*nodes, given), "utf-8")
    return read_network(directory / "map.osm", **options)


def list_node_pairs(network):
    return list(zip(network.edges["source"].to_pylist(), network.edges["target"].to_pylist(), strict=True))


def _format_tags(tags):
    pairs = ((key.replace("__", ":").rstrip("_"), value) for key, value in tags.items() if value is not None)
    return "".join(f'<tag k="{key}" v={quoteattr(value)}/>' for key, value in pairs)
