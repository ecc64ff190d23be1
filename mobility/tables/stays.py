"""The tables of stays and of predicted destinations, in the columns of Booking.com's challenge."""

from mobility.tables.column_matching import Schema
from mobility.tables.columns import Kind
from mobility.tables.values import MISSING_MARKERS

_TRIP_IDS = ["trip_id", "session_id", "journey_id", "itinerary_id", "trip"]
_CITY_NAMES = ["city", "place", "location", "destination"]

STAYS = Schema(
    "stays",
    {
        "utrip_id": Kind.ID,
        "city_id": Kind.ID,
        "user_id": Kind.TEXT,
        "checkin": Kind.TIME,
        "checkout": Kind.TIME,
        "device_class": Kind.TEXT,
        "affiliate_id": Kind.TEXT,
        "booker_country": Kind.TEXT,
        "hotel_country": Kind.TEXT,
        "lon": Kind.NUMBER,
        "lat": Kind.NUMBER,
        "category": Kind.TEXT,
        "is_final": Kind.FLAG,
        "row_num": Kind.NUMBER,
        "total_rows": Kind.NUMBER,
    },
    ((("utrip_id",),), (("city_id",), ("lon", "lat"))),
    aliases={
        "city_id": ["place_id", "location_id", "destination_id", "item_id", "venue_id", "poi_id", *_CITY_NAMES],
        "lon": ["longitude", "lng", "long"],
        "lat": ["latitude"],
        "category": ["venue_category", "poi_category", "category_name", "category_id"],
        "user_id": ["traveller_id", "traveler_id", "customer_id", "guest_id", "user"],
        "checkin": ["checkin_date", "arrival", "arrival_date", "start_date", "date_start", "timestamp", "time", "date"],
        "checkout": ["checkout_date", "departure", "departure_date", "end_date", "date_end"],
        "hotel_country": ["country"],
    },
    fallback_aliases={"utrip_id": _TRIP_IDS},
    ids=("utrip_id",),
    # A stay without its city would stand for the one to predict.
    on_bad_row="null_value",
    missing_markers=MISSING_MARKERS,
)
SUBMISSION = Schema(
    "submission",
    {"utrip_id": Kind.ID, **{f"city_id_{rank}": Kind.ID for rank in range(1, 21)}},
    ((("utrip_id",),), (("city_id_1",),)),
    fallback_aliases={"utrip_id": _TRIP_IDS},
)
