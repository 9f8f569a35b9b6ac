from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("jobs", "0015_logged_runs")]

    operations = []
