from django.contrib.auth import views as auth
from django.urls import path, register_converter
from django.urls.converters import IntConverter

from webapp import listings
from webapp.access import needs
from webapp.api.routes import api
from webapp.listing import list_view
from webapp.models import Role
from webapp.views import (
    accounts,
    bulk,
    compare,
    datasets,
    episodes,
    failure_labels,
    files,
    health,
    home,
    importing,
    latents,
    launch,
    leaderboards,
    library,
    people,
    problems,
    reports,
    runs,
    servers,
    storage,
    stress,
    unsent,
)


class IdConverter(IntConverter):
    regex = "[0-9]{1,15}"  # fits any database's integer


register_converter(IdConverter, "id")

handler400, handler404, handler500 = problems.bad_request, problems.not_found, problems.server_error
handler403 = problems.forbidden

urlpatterns = [
    path("", home.overview, name="home"),
    path("healthz", health.health, name="health"),
    path("sign-in/", accounts.SignIn.as_view(), name="sign_in"),
    path("sign-in/<id:pk>/<str:code>/", accounts.sign_in_by_link, name="sign_in_by_link"),
    path("sign-out/", needs(Role.VIEWER)(auth.LogoutView.as_view()), name="sign_out"),
    path("unsent/", unsent.unsent_forms, name="unsent"),
    path("api/v1/", api.urls),
    path("workers/", home.workers, name="workers"),
    path("workers/<id:pk>/drain/", home.drain, name="drain"),
    path("account/", people.account, name="account"),
    path("access/", people.access, name="access"),
    path("storage/", storage.storage_page, name="storage"),
    path("storage/tidy/", storage.tidy, name="tidy"),
    path("storage/<id:pk>/", storage.act, name="stored_files"),
    path("storage/<id:pk>/download", storage.download, name="stored_files_download"),
    path("bulk/<str:name>/", bulk.act, name="bulk"),
    path("runs/<id:pk>/export.zip", files.export_download, name="export_download"),
    path("launch/", launch.pipeline, name="launch_pipeline"),
    path("launch/demo/", home.start_demo, name="launch_demo"),
    path("launch/sweep/", launch.sweep, name="launch_sweep"),
    path("launch/delays/", launch.delay_sweep, name="launch_delay_sweep"),
    path("launch/import/", importing.choose_source),
    path("launch/import/preview/", importing.preview, name="import_preview"),
    path("launch/server/", servers.register_server, name="register_server"),
    path("launch/<str:kind>/", launch.single, name="launch"),
    path("launch/<str:kind>/forecast", launch.forecast, name="launch_forecast"),
    path("runs/", runs.run_list, name="runs"),
    path("runs/<id:pk>/", runs.run_page, name="run"),
    path("runs/<id:pk>/cancel/", runs.run_action, {"action": "cancel"}, name="run_cancel"),
    path("runs/<id:pk>/retry/", runs.run_action, {"action": "retry"}, name="run_retry"),
    path("runs/<id:pk>/priority/", runs.run_priority, name="run_priority"),
    path("runs/<id:pk>/download", files.run_download, name="run_download"),
    path("runs/<id:pk>/pairs/", stress.pairs_page, name="stress_pairs"),
    path("runs/<id:pk>/retrain/", stress.retrain, name="stress_retrain"),
    path("runs/overlay/", stress.overlay_page, name="overlay"),
    path("groups/<id:pk>/", runs.group_page, name="group"),
    path("groups/<id:pk>/charts", runs.group_charts, name="group_charts"),
    path("groups/<id:pk>/cancel/", runs.group_action, {"action": "cancel"}, name="group_cancel"),
    path("groups/<id:pk>/retry/", runs.group_action, {"action": "retry"}, name="group_retry"),
    path("curves/", runs.curves_page, name="curves"),
    path("curves/data", runs.curves_data, name="curves_data"),
    path("episodes/", list_view(listings.EPISODES, "episodes/list.html"), name="episodes"),
    path("episodes/download", files.episodes_download, name="episodes_download"),
    path("episodes/<id:pk>/", episodes.episode_page, name="episode"),
    path("episodes/<id:pk>/label/", failure_labels.label_episode, name="label_episode"),
    path("episodes/<id:pk>/label/keys/", failure_labels.name_keys, name="name_label_keys"),
    path("episodes/<id:pk>/poster.jpg", files.episode_poster, name="episode_poster"),
    path("episodes/<id:pk>/videos/<str:camera>.mp4", files.episode_video, name="episode_video"),
    path("episodes/<id:pk>/replay/<str:camera>.mp4", files.replay_video, name="replay_video"),
    path("episodes/<id:pk>/download", files.episode_download, name="episode_download"),
    path("datasets/", list_view(listings.DATASETS, "library/datasets.html"), name="datasets"),
    path("datasets/<id:pk>/", datasets.dataset_page, name="dataset"),
    path("datasets/<id:pk>/download", files.dataset_download, name="dataset_download"),
    path("datasets/<id:pk>/contents/", datasets.dataset_contents, name="dataset_contents"),
    path("datasets/<id:pk>/<str:way>/", datasets.new_version, name="dataset_version"),
    path("checkpoints/", list_view(listings.CHECKPOINTS, "library/checkpoints.html"), name="checkpoints"),
    path("checkpoints/<id:pk>/", library.checkpoint_page, name="checkpoint"),
    path("checkpoints/<id:pk>/edit/", servers.edit_server, name="edit_server"),
    path("checkpoints/<id:pk>/download", files.checkpoint_download, name="checkpoint_download"),
    path("benchmarks/", list_view(listings.BENCHMARKS, "library/benchmarks.html"), name="benchmarks"),
    path("benchmarks/new/<str:simulator>/", library.define_benchmark, name="define_benchmark"),
    path("simulators/", library.simulator_list, name="simulators"),
    path("simulators/<str:simulator>/install/", library.install_simulator, name="install_simulator"),
    path("recipes/", library.recipe_list, name="recipes"),
    path("leaderboards/", leaderboards.matrix, name="leaderboards"),
    path("leaderboards/<id:pk>/", leaderboards.leaderboard_page, name="leaderboard"),
    path("compare/", compare.compare_page, name="compare"),
    path("compare/flips/", compare.flips_page, name="flips"),
    path("reports/", list_view(listings.REPORTS, "results/reports.html"), name="reports"),
    path("reports/new/", reports.new_report, name="new_report"),
    path("reports/<id:pk>/", reports.report_page, name="report"),
    path("reports/<id:pk>/export.<str:ending>", reports.report_export, name="report_export"),
    path("latents/<id:pk>/", latents.latents_page, name="latents"),
    path("latents/<id:pk>/data", latents.latents_data, name="latents_data"),
    path("latents/<id:pk>/neighbours", latents.latent_neighbours, name="latent_neighbours"),
]
