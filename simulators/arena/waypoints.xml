<mujoco model="waypoints">
  <option timestep="0.01" gravity="0 0 0" integrator="implicitfast"/>
  <statistic extent="8" center="0 0 1"/>
  <visual>
    <headlight ambient="0.65 0.65 0.65" diffuse="0.1 0.1 0.1" specular="0 0 0"/>
    <map znear="0.005"/>
  </visual>
  <asset>
    <texture type="skybox" builtin="flat" rgb1="1 1 1" rgb2="1 1 1" width="8" height="48"/>
    <!-- In a model without materials, MuJoCo ignores the sky's texture, and the sky could not be dimmed. -->
    <material name="unused"/>
  </asset>
  <default>
    <geom contype="0" conaffinity="0" condim="1"/>
    <default class="wall"><geom type="box" conaffinity="1" group="3"/></default>
    <!-- Invisible and smooth, so that the agent slides round an object and never looks out of one. -->
    <default class="fence"><geom type="capsule" size="0.6 2" conaffinity="1" group="3"/></default>
    <default class="post"><geom type="cylinder" size="0.04 1.2" pos="0 0 -1.2" rgba="0.8 0.8 0.8 1" group="1"/></default>
  </default>
  <worldbody>
    <light pos="1 -2 8" dir="-0.1 0.2 -1" directional="true" diffuse="0.35 0.35 0.35" specular="0 0 0"/>
    <geom name="floor" type="box" size="60 60 0.05" pos="0 0 -0.05" rgba="0.92 0.92 0.92 1"/>
    <geom class="wall" size="0.1 4.2 1.6" pos="4.1 0 1.6"/>
    <geom class="wall" size="0.1 4.2 1.6" pos="-4.1 0 1.6"/>
    <geom class="wall" size="4.2 0.1 1.6" pos="0 4.1 1.6"/>
    <geom class="wall" size="4.2 0.1 1.6" pos="0 -4.1 1.6"/>

    <body name="red ball" mocap="true">
      <geom type="sphere" size="0.6" rgba="0.9 0.08 0.08 1"/><geom class="fence"/><geom class="post"/>
    </body>
    <body name="blue box" mocap="true">
      <geom type="box" size="0.47 0.47 0.47" rgba="0.08 0.2 0.95 1"/><geom class="fence"/><geom class="post"/>
    </body>
    <body name="green barrel" mocap="true">
      <geom type="cylinder" size="0.48 0.58" rgba="0.08 0.7 0.12 1"/><geom class="fence"/><geom class="post"/>
    </body>
    <body name="yellow egg" mocap="true">
      <geom type="ellipsoid" size="0.52 0.52 0.7" rgba="1 0.9 0.05 1"/><geom class="fence"/><geom class="post"/>
    </body>
    <body name="purple pill" mocap="true">
      <geom type="capsule" size="0.45 0.3" rgba="0.65 0.1 0.8 1"/><geom class="fence"/><geom class="post"/>
    </body>

    <body name="agent" pos="0 0 1.2">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="y" type="slide" axis="0 1 0"/>
      <geom type="sphere" size="0.25" mass="1" contype="1" group="3"/>
    </body>
    <body name="head" mocap="true">
      <camera name="front" xyaxes="0 -1 0 0 0 1" fovy="90"/>
    </body>
  </worldbody>
  <actuator>
    <velocity joint="x" kv="100" forcerange="-150 150"/>
    <velocity joint="y" kv="100" forcerange="-150 150"/>
  </actuator>
</mujoco>
