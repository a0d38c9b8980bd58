"""From data to tokens: read (`sources`), recognise (`shapes`), `render`, `cache`, cut (`examples`), `split`."""
