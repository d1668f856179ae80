"""The web dashboard behind `ramet dashboard`. It only reads run directories, and never talks to a running launcher.

`app` has the routes, and `run_view` builds their answers. `metric_index` and `episode_index` follow a run's two JSON
Lines files as they grow, through the helpers in `files`. `findings` derives the warnings. The page itself is in
`static/`: plain JavaScript modules without a build step or a library, which start at `app.js`.
"""
