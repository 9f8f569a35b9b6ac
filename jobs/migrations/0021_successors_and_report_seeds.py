from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("jobs", "0020_first_success_of_stored_runs")]

    operations = [
        migrations.AddField(
            model_name="run",
            name="superseded_by",
            field=models.ManyToManyField(related_name="supersedes", to="jobs.run"),
        ),
        migrations.AddField(model_name="reportentry", name="seed", field=models.JSONField(null=True)),
    ]
