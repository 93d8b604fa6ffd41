"""Drop-in stand-ins for the interfaces of other engines."""
