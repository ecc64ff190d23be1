"""`/v1/destinations`: `DestinationModel.predict` over HTTP."""

import re
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mobility.destinations.examples import add_row_numbers
from mobility.serving.endpoints.tables import TableEndpoint, concatenate_tables, find_invalid_rows
from mobility.serving.http.table_requests import STAY_PARSER, DestinationQueryOptions, ParsedRequest
from mobility.serving.settings import RequestLimits
from mobility.tables.columns import combine_chunks
from mobility.tables.json_rows import Row

if TYPE_CHECKING:
    # It imports torch, which the replicas of a route model do not need.
    from mobility.destinations.model import DestinationModel

_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,18}")


class DestinationsEndpoint(TableEndpoint[DestinationQueryOptions]):
    """A trip with an invalid stay gets no cities, because its other stays would describe a different trip."""

    def __init__(self, model: DestinationModel, limits: RequestLimits) -> None:
        super().__init__(replace(STAY_PARSER, schema=model.stay_schema), limits)
        self.model = model
        self._has_integer_city_ids = pa.types.is_integer(model.city_ids.type)

    def can_merge(self, request: ParsedRequest[DestinationQueryOptions]) -> bool:
        return request.history is None

    def compute_results(self, requests: list[ParsedRequest[DestinationQueryOptions]]) -> tuple[pa.Table, list[int]]:
        stays, options, history = concatenate_tables(requests), requests[0].options, requests[0].history
        trip_ids, row_counts = stays["utrip_id"], [request.table.num_rows for request in requests]
        if len(requests) > 1:
            # Equal ids in different requests are different trips.
            codes = combine_chunks(trip_ids).dictionary_encode().indices.to_numpy()
            codes = np.repeat(np.arange(len(requests)), row_counts) * len(stays) + codes
            stays = stays.set_column(stays.column_names.index("utrip_id"), "utrip_id", pa.array(codes))
        history_index = None if history is None else self.model.index_history(history)
        results = self.model.predict_conformed(add_row_numbers(stays), options.top, options.scores, history_index)
        columns = results.drop_columns(["trip_row", "utrip_id"])
        if invalid_rows := find_invalid_rows(requests):
            has_invalid_stay = pc.is_in(results["utrip_id"], stays["utrip_id"].take(invalid_rows))
            columns = pa.table(
                [pc.if_else(has_invalid_stay, None, each) for each in columns.columns], columns.column_names
            )
            status = columns["status"].fill_null("invalid")
            columns = columns.set_column(columns.column_names.index("status"), "status", status)
        first_rows = results["trip_row"].to_numpy()
        trip_counts = np.diff(first_rows.searchsorted([0, *accumulate(row_counts)])).tolist()
        return columns.add_column(0, "utrip_id", trip_ids.take(first_rows)), trip_counts

    def restore_ids(self, rows: list[Row], request: ParsedRequest[DestinationQueryOptions]) -> None:
        # One non-numeric `city_id` in any request makes the model return all of the batch's cities as strings.
        for row in rows if self._has_integer_city_ids else ():
            for name, value in row.items():
                is_text_id = name.startswith("city_id_") and isinstance(value, str)
                if is_text_id and _INTEGER_PATTERN.fullmatch(value) and abs(int(value)) < 2**63:
                    row[name] = int(value)
        super().restore_ids(rows, request)
