import gzip

import pytest

from mobility import InputError, read_network
from mobility.network.io import write_network
from tests.network.extracts import list_node_pairs, make_document, make_node, make_restriction, make_way, read_osm
from tests.network.readers.test_osm import CROSS, is_route_allowed

PROFILES = ("car", "taxi", "motorcycle", "bicycle", "foot")
FERRY = {"highway": None, "route": "ferry"}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        # The number of open directions for each of PROFILES.
        ({}, "22222"),
        ({"oneway": "yes"}, "11112"),
        ({"oneway": "yes", "oneway__bicycle": "no"}, "11122"),
        ({"oneway": "yes", "cycleway__left": "opposite_lane"}, "11122"),
        ({"oneway": "yes", "oneway__psv": "no"}, "12112"),
        ({"highway": "footway", "oneway__foot": "yes"}, "00021"),
        ({"highway": "motorway"}, "11100"),
        ({"highway": "trunk", "bicycle": "yes"}, "22220"),
        ({"highway": "primary", "motorroad": "yes"}, "22200"),
        ({"highway": "cycleway"}, "00020"),
        ({"highway": "steps"}, "00002"),
        ({"highway": "track", "access": "permissive"}, "22222"),
        ({"highway": "busway", "psv": "designated"}, "02000"),
        ({"highway": None, "man_made": "pier"}, "00022"),
        ({"highway": None, "amenity": "parking"}, "00022"),
        ({"highway": None, "railway": "rail", "access": "yes"}, "00000"),
        ({"access": "taxi"}, "02000"),
        ({"access": "psv"}, "02000"),
        ({"access": "no", "bus": "yes"}, "00000"),
        ({"motor_vehicle": "no", "taxi": "yes"}, "02022"),
        ({"motorcar": "no"}, "00222"),
        ({"motorcycle": "no"}, "22022"),
        ({"vehicle": "no"}, "00002"),
        ({"bicycle": "use_sidepath", "foot": "no"}, "22200"),
        (FERRY, "22222"),
        (FERRY | {"foot": "yes"}, "00022"),
        (FERRY | {"foot": "yes", "motorcar": "yes", "bicycle": "no"}, "22202"),
    ],
)
def test_tags_open_a_way_by_profile(tmp_path, tags, expected):
    elements = make_way(1, [11, 21], **tags), make_way(2, [55, 56])
    networks = [read_osm(tmp_path, *elements, profile=profile) for profile in PROFILES]
    assert "".join(str(network.edges.num_rows - 2) for network in networks) == expected


def test_barriers_and_restrictions_apply_by_profile(tmp_path):
    def list_allowed_profiles(*elements):
        networks = (read_osm(tmp_path, *CROSS, *elements, profile=profile) for profile in PROFILES)
        return [network.profile for network in networks if is_route_allowed(network, 12, 22, 23)]

    assert list_allowed_profiles(make_node(22, barrier="bollard")) == ["bicycle", "foot"]
    assert list_allowed_profiles(make_node(22, barrier="stile")) == ["foot"]
    assert list_allowed_profiles(make_node(22, vehicle="no", taxi="yes")) == ["taxi", "foot"]
    assert list_allowed_profiles(make_restriction("no_left_turn", 1, 22, 4)) == ["foot"]
    exempting = make_restriction("no_left_turn", 1, 22, 4, except_="psv;bicycle")
    assert list_allowed_profiles(exempting) == ["taxi", "bicycle", "foot"]


@pytest.mark.parametrize(
    ("profile", "expected_kph"), [("car", [50, 25, 20, 10]), ("bicycle", [15, 5, 20, 10]), ("foot", [5, 5, 20, 10])]
)
def test_speeds_depend_on_the_profile_except_on_ferries(tmp_path, profile, expected_kph):
    ways = [{"maxspeed": "50"}, {"bicycle": "dismount"}, FERRY | {"duration": "00:00:20"}, FERRY]
    elements = (make_way(row, [row, row + 10], **tags) for row, tags in enumerate(ways, 1))
    network = read_osm(tmp_path, *elements, profile=profile)
    assert (3.6 * network.length_m / network.free_flow_time_s)[::2] == pytest.approx(expected_kph, abs=0.1)


def test_the_profile_is_recorded_and_another_is_rejected(tmp_path):
    write_network(read_osm(tmp_path, *CROSS, profile="foot"), tmp_path / "city")
    assert read_network(tmp_path / "city", largest_component=True, turn_restrictions=False).profile == "foot"
    assert read_network(tmp_path / "city/edges.parquet").profile == "foot"
    with pytest.raises(InputError, match="built for the profile 'foot'"):
        read_network(tmp_path / "city", profile="car")
    with pytest.raises(InputError, match="Invalid profile 'boat'"):
        read_network(tmp_path / "city", profile="boat")


@pytest.mark.parametrize(
    "versions",
    [
        [make_way(1, [11, 21]).replace("<way ", "<way action='delete' ")],
        [make_way(1, [11, 21]), '<way id="1" version="2" visible="false"/>'],
        [make_way(1, [11, 21], access="no").replace("<way ", '<way version="2" '), make_way(1, [11, 21])],
    ],
)
@pytest.mark.parametrize("name", ["a.osm", "a.osm.gz"])
def test_deleted_and_superseded_ways_are_left_out(tmp_path, versions, name):
    content = make_document(*map(make_node, (11, 21, 31)), *versions, make_way(2, [21, 31])).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    network = read_network(tmp_path / name)
    assert list_node_pairs(network) == [(21, 31), (31, 21)]
    assert sum(network.left_out.values()) == 1
