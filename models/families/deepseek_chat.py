"""Chat templates for DeepSeek-V3.2 and V4, whose makers publish their format only as Python.

They cover conversations of system, user and assistant turns that end with the user's. With `thinking` or
`enable_thinking` the prompt ends with `<think>`, and the reasoning of earlier answers is dropped.
"""

# Their tokens have a fullwidth bar and a low block in place of | and _.
_OPENING = r"""
{%- set start, end = '<\uff5cbegin\u2581of\u2581sentence\uff5c>', '<\uff5cend\u2581of\u2581sentence\uff5c>' %}
{%- set user, assistant = '<\uff5cUser\uff5c>', '<\uff5cAssistant\uff5c>' %}
{%- set thinks = thinking or enable_thinking %}
{%- macro reply(text) %}{{ text.split('</think>', 1)[-1] if thinks else text }}{% endmacro %}
{{- start }}"""

V32_TEMPLATE = (
    _OPENING
    + r"""
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- message.content }}
    {%- elif message.role == 'user' %}
        {{- user + message.content + assistant + ('<think>' if thinks and loop.last else '</think>') }}
    {%- else %}
        {{- reply(message.content) + end }}
    {%- endif %}
{%- endfor %}"""
)

# Here a run of the user's messages is one turn, and an answer opens only where one follows.
V4_TEMPLATE = (
    _OPENING
    + r"""
{%- for message in messages %}
    {%- set previous = none if loop.first else loop.previtem.role %}
    {%- if message.role == 'system' %}
        {{- message.content }}
    {%- elif message.role == 'user' %}
        {{- ('\n\n' if previous == 'user' else user) + message.content }}
    {%- else %}
        {{- assistant + '</think>' if previous in ('system', 'user') else '' }}
        {{- reply(message.content) + end }}
    {%- endif %}
{%- endfor %}
{{- assistant + ('<think>' if thinks else '</think>') }}"""
)
