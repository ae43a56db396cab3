"""Jobs, described as the leader sees them."""

from preflight.model.job import Place, Seat


def seat(task, ranks=1, host="h0", machine=None):
    places = tuple(Place(task * ranks + index, None) for index in range(ranks))
    return Seat(task, host, machine or host, int(host[1:]), 0, places, 1, ranks)
