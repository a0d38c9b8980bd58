"""The OpenAI-compatible server behind `serve`.

`app` has the routes, `protocol` their JSON, `completions` turns a request into tokens and its tokens into a reply,
`scheduler` runs the engine on a thread of its own, and `running` starts and stops it all.
"""
