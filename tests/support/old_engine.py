"""Makes chDB's build of ClickHouse 25.8 do what a 25.8 server does."""

from string import ascii_lowercase, ascii_uppercase, digits


def patch_engine_25_8(client):
    """That build leaves out base64, and the Time type is still behind a setting."""
    client.set_client_setting("enable_time_time64_type", 1)
    sextet = f"right(bin(toUInt8(position('{ascii_uppercase}{ascii_lowercase}{digits}+/', letter) - 1)), 6)"
    bits = f"arrayStringConcat(arrayMap(letter -> {sextet}, splitByString('', packed)))"
    size = "intDiv(length(replaceAll(packed, '=', '')) * 3, 4)"
    client.command(f"CREATE FUNCTION IF NOT EXISTS base64Decode AS packed -> left(unbin({bits}), {size})")
