"""A module that the stored artifacts use, and whose source the first release did not save."""


def format_label(number):
    return f"order-{number}"


def convert(text, base):
    return int(text, base)
