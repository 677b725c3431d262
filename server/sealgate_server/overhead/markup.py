"""HTML and SVG in which text is escaped unless it came from `tag`."""

from html import escape


class Markup(str):
    pass


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """`class_` becomes `class`, and `aria_label` becomes `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(f"{it:.1f}" if isinstance(it, float) else str(it))}"'
        for key, it in attributes.items()
    )
    content = "".join(child if isinstance(child, Markup) else escape(child) for child in children)
    return Markup(f"<{name}{pairs}>" if name == "meta" else f"<{name}{pairs}>{content}</{name}>")
