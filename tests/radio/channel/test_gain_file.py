import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floa_flower.radio import Channel, Replay, Round
from floa_flower.radio.channel.gain_file import read_gains

GAINS = [[0.5, 1.25], [2e-3, 1], [0.75, 3.5]]


def read_csv_gains(tmp_path, text):
    (tmp_path / "gains.csv").write_bytes(text.encode())
    return read_gains(tmp_path / "gains.csv")[:, :, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        "0.5,1.25\n0.002,1\n0.75,3.5",
        "\ufeffa,b\r\n0.5,1.25\r\n2E-03,1\r\n0.75,3.5\r\n,\r\n",
        "round;near;far\n1;0,5;1,25\n2;0,002;1\n3;0,75;3,5\n",
        'near,far\n"0,5","1,25"\n"0,002",1\n"0,75","3,5"\n',
        "a,Time (s),b,notes\n0.5,0.1,1.25,ok\n0.002,0.2,1,\n0.75,0.3,3.5,rain\n",
        ",0,1\n0,0.5,1.25\n1,0.002,1\n2,0.75,3.5\n",
        "Site survey,,\n,,\n,a,b\n,0.5,1.25\n,0.002,1\n\n,0.75,3.5\n",
        "sep=;\n# exported\n0.5; 1.25;\n0.002; 1;\n0.75; 3.5;\n",
        "# round,a,b\n1,0.5,1.25\n2,0.002,1\n3,0.75,3.5\n",
        "# a survey\n# round a b\n1.0e+00 0.5 1.25\n2.0e+00 0.002 1\n3.0e+00 0.75 3.5\n",
        "   5.0e-01   1.25\n   2.0e-03   1\n   7.5e-01   3.5\n",
        "round,101,102\n1,0.5,1.25\n2,0.002,1\n3,0.75,3.5\n",
        "# 101,102\n0.5,1.25\n0.002,1\n0.75,3.5\n",
        "(0.5+0j)\t1.25 + 0i\n0.002\t1\n0.75\t3.5\n",
    ],
)
def test_all_export_formats_give_the_same_gains(tmp_path, text):
    np.testing.assert_array_equal(read_csv_gains(tmp_path, text), GAINS)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("0.5,1.5\n0.5,oops\n", "line 2, column 2: 'oops'"),
        ("x,1.5\n0.5,2.5\n", "line 1, column 1"),
        ("0.5,1.5\n0.5,\n", "line 2, column 2"),
        ("0.5,1.5\n#N/A,2.5\n", "line 2, column 1"),
        ("nan,nan\n0.5,2.5\n", "line 1, column 1"),
        ("0.5,1.5\n0.5\n", "line 2 has 1 cells"),
        ("a (dB),b (dB)\n-3,2\n", "dB"),
        ("-80.5,-71\n-90,-60.2\n", "dB"),
        ("0,1\n0.5,1.5\n", "device numbers"),
        ("1,0.5\n2,0.5\n3,0.5\n", "round numbers"),
        ("# a_dB,b_dB\n3.5,2.5\n", "dB"),
        ("Path gain in dB\n\na,b\n3.5,2.5\n", "dB"),
        ("101,102,103\n0.5,1.5,0.2\n", "device numbers"),
        ("re0,im0,re1,im1\n0.5,1.5,0.2,0.1\n", "has separate components"),
        ("# I0 Q0\n0.5 1.5\n", "has separate components"),
        ("round,device,gain\n1,0,0.5\n1,1,0.2\n", "'device' contains no gains"),
        ("x,a\n1.0,0.5\n2.0,0.5\n", "round numbers"),
        ("a,status\n0.5,checked\n", "line 2, column 2: 'checked'.*columns="),
        ("", "no gains"),
    ],
)
def test_a_table_error_states_its_position(tmp_path, text, expected_message):
    with pytest.raises(ValueError, match=rf"gains\.csv.*{expected_message}"):
        read_csv_gains(tmp_path, text)


def test_an_npy_error_states_its_position(tmp_path):
    for array, expected_message in ((np.array([[1, np.inf]]), "round 1, device 1"), (np.ones(3), "rounds.*devices")):
        np.save(tmp_path / "gains.npy", array)
        with pytest.raises(ValueError, match=expected_message):
            read_gains(tmp_path / "gains.npy")


@given(st.integers(1, 6), st.integers(2, 6), st.sampled_from(",;\t "), st.booleans())
def test_savetxt_output_round_trips(tmp_path_factory, rounds, devices, delimiter, is_complex):
    gains = np.random.default_rng(rounds).standard_normal((rounds, 2 * devices)).view(complex)
    gains, path = gains if is_complex else np.abs(gains), tmp_path_factory.mktemp("gains") / "gains.csv"
    np.savetxt(path, gains, delimiter=delimiter, header="a survey")
    np.testing.assert_array_equal(read_gains(path, allow_ambiguous=True)[:, :, 0, 0], gains)
    if not is_complex and rounds > 1 and (np.diff(gains[:, 0]) > 0).all():
        with pytest.raises(ValueError, match="column 1"):
            read_gains(path)
    else:
        np.testing.assert_array_equal(read_gains(path)[:, :, 0, 0], gains)


def test_fades_in_decibels_are_refused_and_signed_amplitudes_are_not(tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "bare.npy", 10 * np.log10(rng.exponential(size=(50, 10))))
    np.savez(tmp_path / "named.npz", gains_dB=np.ones((2, 2)))
    for name in ("bare.npy", "named.npz"):
        with pytest.raises(ValueError, match="dB"):
            read_gains(tmp_path / name)
    np.save(tmp_path / "signed.npy", signed := 3 * rng.standard_normal((50, 10)))
    np.testing.assert_array_equal(read_gains(tmp_path / "signed.npy")[:, :, 0, 0], signed)


def draw_gains(replay, round_count, device_count, antenna_count=1):
    """Return the (rounds, devices, subcarriers, antennas) gains that a channel draws."""
    channel = Channel(replay)
    rounds = (Round(0, number, np.arange(device_count)) for number in range(1, round_count + 1))
    return np.array([channel.draw(round, range(channel.subcarriers), antenna_count).gains for round in rounds])


def load_table(tmp_path, text, **settings):
    (tmp_path / "gains.csv").write_text(text)
    return Replay(tmp_path / "gains.csv", **settings)


def load_array(tmp_path, array, axes, **settings):
    np.save(tmp_path / "gains.npy", array)
    return Replay(tmp_path / "gains.npy", axes, **settings)


@pytest.mark.parametrize("device_names", ["a,b", "0,1", "slot_1,slot_2"])
@pytest.mark.parametrize(
    "name",
    [
        "timestep",
        "time_step",
        "TimeStep",
        "epoch",
        "Slot",
        "Frame no.",
        "iteration",
        "Unnamed: 0",
        "sim_time",
        "t [ms]",
    ],
)
def test_a_time_column_is_not_a_device(tmp_path, name, device_names):
    text = f"{name},{device_names}\n0.5,0.5,1.25\n1.0,0.002,1\n1.7,0.75,3.5\n"
    np.testing.assert_array_equal(read_csv_gains(tmp_path, text), GAINS)


def test_a_numbered_row_label_is_not_a_header(tmp_path):
    with pytest.raises(ValueError, match="line 1, column 1: 'frame 1'"):
        read_csv_gains(tmp_path, "frame 1,1,1\nframe 2,0.5,0.7\n")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("zeit,a,b\n0.5,0.8,0.3\n0.7,0.7,0.2\n1.5,0.5,0.4\n", r"1 \('zeit'\) is strictly increasing"),
        ("0.5,0.8\n0.7,0.7\n1.5,0.5\n", "1 is strictly increasing"),
        ("a,x\n0.8,0.3\n0.7,0.2\n0.5,0.1\n", r"2 \('x'\) is evenly spaced"),
        ("0.8,0.1\n0.7,0.2\n0.5,0.3\n", "2 is evenly spaced"),
        ("".join(f"0.5,{index**2}.5\n" for index in range(8)), "2 is strictly increasing"),
        ("a,speed\n0.8+1j,0.3\n0.7-1j,0.2\n", r"2 \('speed'\) is real among complex"),
        ("ue1,ue2,temp\n0.8,0.3,20.5\n0.7,0.2,20.1\n", r"3 \('temp'\) does not match"),
        ("ue1,ue2,x1\n0.8,0.3,20.5\n0.7,0.2,20.1\n", r"3 \('x1'\) does not match"),
        ("s,t\n0.8,0.3\n0.7,0.2\n", r"2 \('t'\) has the name of a label"),
        ("wrist,index_finger\n0.8+1j,0.3+1j\n", r"2 \('index_finger'\) has the name of a label"),
    ],
)
def test_a_column_that_could_be_a_label_is_refused(tmp_path, text, expected_message):
    with pytest.raises(ValueError, match=rf"column {expected_message}.*columns="):
        load_table(tmp_path, text)
    assert load_table(tmp_path, text, allow_ambiguous=True).mean_gain_range[0] > 0


def test_headers_with_one_numbered_stem_are_devices(tmp_path):
    np.testing.assert_array_equal(
        read_csv_gains(tmp_path, "ue1,ue2\n1,0.1j\n2,0.2\n3,0.3\n"), [[1, 0.1j], [2, 0.2], [3, 0.3]]
    )


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("x,b,RSSI (dBm),a", ["a", "b"]),
        ("x,b,distance,a", "a, b"),
        ("x,102,y,101", [101, 102]),
        ("x,frame,y,slot", ("slot", "frame")),
    ],
)
def test_declared_columns_are_read_in_their_order(tmp_path, header, columns):
    replay = load_table(tmp_path, f"{header}\n1,0.2,-80,0.1\n2,0.4,n/a,0.2\n3,0.6,-70,0.3\n", columns=columns)
    np.testing.assert_allclose(draw_gains(replay, 3, 2)[..., 0, 0], [[0.1, 0.2], [0.2, 0.4], [0.3, 0.6]])
    assert replay in {replay} and "columns=" in repr(replay)


@pytest.mark.parametrize(
    ("text", "settings", "expected_message"),
    [
        ("a,b\n0.5,0.2\n", {"columns": ["c"]}, "'c', which occurs 0 times"),
        ("a,a\n0.5,0.2\n", {"columns": ["a"]}, "'a', which occurs 2 times"),
        ("0.5,0.2\n", {"columns": ["a"]}, "no header"),
        ("a,b\n0.5,0.2\n", {"columns": ["a", "a"]}, "distinct"),
        ("a,b\n0.5,0.2\n", {"columns": []}, "non-empty"),
        ("a,b\n0.5,0.2\n", {"columns": 2}, "list"),
        ("a_dB,b\n0.5,0.2\n", {"columns": ["a_dB"]}, "indicates dB"),
        ("Gains in dB\na,b\n0.5,0.2\n", {"columns": ["a"]}, "indicates dB"),
        ("a,b\n0.5,0.2\n", {"total_subcarriers": 64}, "requires axes=deepmimo"),
        ("a,b\n0.5,0.2\n", {"axes": "Sionna"}, "did you mean sionna"),
        ("a,b\n0.5,0.2\n", {"axes": "rounds,deepmimo"}, "alone"),
        ("a,b\n0.5,0.2\n", {"allow_ambiguous": "no"}, "true or false"),
    ],
)
def test_invalid_replay_settings_are_refused(tmp_path, text, settings, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        load_table(tmp_path, text, **settings)


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (2, 3, 5, 1), (1, 1, 1, 1)])
@pytest.mark.parametrize("symbol_count", [1, 14])
def test_the_sionna_layout_is_read_by_position(tmp_path, shape, symbol_count):
    expected = np.random.default_rng(0).standard_normal((*shape, 2)) @ [1, 1j]
    array = np.einsum("rdsa->rads", expected)[:, None, :, :, None, None].repeat(symbol_count, axis=5)
    replay = load_array(tmp_path, array, "sionna")
    np.testing.assert_allclose(draw_gains(replay, shape[0], shape[1], shape[3]), expected)
    with pytest.raises(ValueError, match=f"gains for {shape[1]} devices"):
        replay.require_size(devices=14)
    with pytest.raises(ValueError, match="round 3 is needed"):
        replay.require_size(rounds=3)


@pytest.mark.parametrize(("total_subcarriers", "subcarrier_count"), [(None, 512), (None, 1), (64, 8)])
def test_deepmimo_gains_have_the_power_of_their_path(tmp_path, total_subcarriers, subcarrier_count):
    total = total_subcarriers or 512
    path_powers = np.array([1e-8, 1e-10, 1e-9])
    response = np.fft.fft(np.sqrt(path_powers)[:, None] * np.eye(total)[3], norm="ortho")[:, :subcarrier_count]
    array = response[:, None, None].repeat(2, axis=2)
    replay = load_array(tmp_path, array, "deepmimo", total_subcarriers=total_subcarriers)
    expected = np.broadcast_to(path_powers[:, None, None], (2, 3, subcarrier_count, 2))
    np.testing.assert_allclose(np.abs(draw_gains(replay, 2, 3, 2)) ** 2, expected)


def test_an_array_that_does_not_match_its_settings_is_refused(tmp_path):
    varying = 1e-9 * np.random.default_rng(0).random((2, 1, 1, 3, 1, 14, 4))
    for array, axes, settings, expected_message in (
        (varying, "sionna", {}, r"14 OFDM symbols differ.*h\[\.\.\., :1, :\]"),
        (np.ones((2, 2, 1, 3, 1, 1, 4)), "sionna", {}, "requires the shape"),
        (np.ones((2, 3, 4)), "sionna", {}, "requires the shape"),
        (np.ones((3, 2, 2, 4)), "deepmimo", {}, "requires the shape"),
        (np.ones((3, 1, 2, 1024)), "deepmimo", {}, "total_subcarriers=512"),
        (np.ones((3, 1, 2, 4)), "deepmimo", {"total_subcarriers": 0}, "at least 1"),
        (np.ones((2, 3)), "rounds,devices", {"columns": ["a"]}, "requires a text table"),
    ):
        with pytest.raises(ValueError, match=expected_message):
            load_array(tmp_path, array, axes, **settings)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 1, 1, 20, 1, 14, 64), "rounds,antennas,devices,subcarriers"),
        ((1, 1, 4, 20, 1, 1, 1), "rounds,devices"),
        ((20, 1, 4, 64), "devices,antennas,subcarriers"),
        ((5, 1, 64), "rounds,devices"),
        ((1, 20, 64), "rounds,devices"),
    ],
)
def test_an_ambiguous_squeeze_is_refused(tmp_path, shape, axes):
    with pytest.raises(ValueError, match=r"with _ for.*axes=sionna.*axes=deepmimo"):
        load_array(tmp_path, np.ones(shape), axes)
    replay = load_array(tmp_path, np.ones(shape), axes, allow_ambiguous=True)
    np.testing.assert_array_equal(replay.mean_gains(np.arange(2)), 1)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 1, 1, 3, 1, 1, 1), "rounds,devices"),
        ((2, 3, 1), "rounds,devices"),
        ((1, 3), "devices"),
        ((3, 1), "devices"),
    ],
)
def test_an_unambiguous_squeeze_is_read(tmp_path, shape, axes):
    array = 1 + np.random.default_rng(0).random(shape)
    expected = array.reshape(-1, 3)
    np.testing.assert_allclose(draw_gains(load_array(tmp_path, array, axes), len(expected), 3)[..., 0, 0], expected)


def test_allow_ambiguous_reads_a_timestep_column_as_a_device_and_keeps_the_repr(tmp_path):
    replay = load_table(tmp_path, "timestep,a\n0.5,0.8\n1.0,0.7\n", allow_ambiguous=True)
    np.testing.assert_allclose(draw_gains(replay, 2, 2)[..., 0, 0], [[0.5, 0.8], [1.0, 0.7]])
    assert repr(replay) == f"Replay(path={replay.path!r}, axes=('rounds', 'devices'), key=None, add_path_loss=False)"
